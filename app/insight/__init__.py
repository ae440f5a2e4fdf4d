"""Answers for operators: why something happened, what would have, and how the fleet is doing."""
