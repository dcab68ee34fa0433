"""One `run` command: its jobs, their rounds of blocks, and the fleet of workers."""
