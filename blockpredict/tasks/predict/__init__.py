"""Applying a model to a volume."""
