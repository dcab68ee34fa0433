"""Segmenting in blocks, with the labels of one pass over the whole volume.

Each block is cut into fragments. A merge joins the fragments of a time point into objects, and each
block is then relabelled. Each method defines its result. In the names of stored files
and of stages, fragments are `pieces`.
"""
