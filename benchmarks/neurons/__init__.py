"""Benchmarks of the merge and of meshes."""
