"""Many jobs in one config: `for_each` and `steps`."""
