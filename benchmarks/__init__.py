"""Benchmarks of blockpredict. `python -m benchmarks --help` lists the options."""
