"""`init`: a first config for a model and an input."""
