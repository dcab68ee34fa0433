"""Tracing: finding a model's geometry from the model itself, with no GPU.

A traced pass, which does no arithmetic, follows each axis through the operators (`tracer`,
`rules`). If an operator has no rule, real passes on noise are used instead (`measure`).
"""
