"""Faster ways to run the same arithmetic."""
