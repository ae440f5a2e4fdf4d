"""The `ebbtide` command: talks to the API and launches processes."""
