"""Segmenting in blocks, with the labels of one pass over the whole volume.

Each block is cut into pieces. One merge joins the pieces into objects, and each block is then
relabelled. `docs/segmentation.md` has the definitions.
"""
