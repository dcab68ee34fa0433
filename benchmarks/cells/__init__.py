"""Benchmarks of Cellpose, flows and tables."""
