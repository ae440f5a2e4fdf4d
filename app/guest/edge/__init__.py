"""The edge: runs one command for each delivered task, at most once."""
