"""What runs on a compute node: the worker, and the templates of job scripts."""
