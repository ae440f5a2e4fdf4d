"""What is known about each VM."""
