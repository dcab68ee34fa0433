"""Tracing: finding a model's geometry and graph from the model itself, with no GPU.

A traced pass does no arithmetic. One rule for each operator (`rules`) follows the axes through it,
and says how a sweep runs it on a part. The `tracer` makes the graph of these. If an operator has no
rule, the geometry comes from real passes on noise instead (`measure`).
"""
