"""One `run` command: its jobs, their rounds of blocks, and the pool of workers."""
