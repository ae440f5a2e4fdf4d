"""When VMs sleep and end."""
