"""A worker: the threads that read, compute and write its blocks."""
