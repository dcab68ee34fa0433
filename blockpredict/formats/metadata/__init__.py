"""A parser for each metadata convention: its axes, voxel size, offset and units."""
