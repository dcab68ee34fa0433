"""From a config to its jobs, and how each meets what is stored."""
