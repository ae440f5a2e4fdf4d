"""Each peer does the work of a delivery: one signed POST, with its outcome committed."""
