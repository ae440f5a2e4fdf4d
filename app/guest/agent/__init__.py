"""The activity agent: tells the hub whether this machine is doing real work."""
