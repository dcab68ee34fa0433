"""From a config to a plan. Nothing here writes."""
