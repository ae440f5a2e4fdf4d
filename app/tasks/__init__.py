"""Accepted work reaches its executor, or ends with a reason."""
