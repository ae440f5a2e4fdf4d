"""What stops a guest program, worded for the person who started it."""


class FatalError(Exception):
    """Starting again will not help until somebody acts on the message."""
