"""Stages: passes over a grid of blocks, each of which makes a product from those it needs."""
