"""Ebbtide: delivers agent tasks, and sleeps and recycles idle VMs."""
