"""Voxels, blocks and tiles: where they lie, and what a model makes of them."""
