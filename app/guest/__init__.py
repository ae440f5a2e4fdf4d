"""Runs inside VMs, on Python 3.9+ and its standard library alone."""
