"""What a layer's call costs, and the few shapes that a GPU's convolutions are called in.

cuDNN searches for an algorithm for each new shape. So a convolution on a GPU runs only in its shape
for a whole block, and in a few fractions of that. Any other box is cut into those, or padded.
"""

import math
from collections.abc import Sequence

from blockpredict.engine.sweep.layers import Layer
from blockpredict.geometry.blocks import ceil_div

# What the rows and the two other sides are divided by.
_DIVISORS = ((1, 1, 1), (4, 1, 1), (1, 8, 1), (1, 1, 8), (1, 4, 4))
SHAPES_FOR_A_LAYER = len(_DIVISORS)

# The arithmetic that takes as long as gathering a call's input and starting its kernels.
CPU_CALL_FLOPS, GPU_CALL_FLOPS = 5e7, 5e9
_FLOPS_FOR_A_VALUE = 200  # to write it and read it again
_VOXELS_FOR_THE_WEIGHTS = 256  # to read them and lay them out


def overhead_voxels(layer: Layer, call_flops: float) -> float:
    """Return the number of voxels that take as long as a call does by itself."""
    flops = layer.flops_per_voxel + _FLOPS_FOR_A_VALUE * layer.last.channels
    return call_flops / flops + _VOXELS_FOR_THE_WEIGHTS


def shapes_from(usual: Sequence[int], axis: int) -> list[tuple[int, ...]]:
    """Return the shapes of a layer whose usual call has this one, in a sweep along `axis`."""
    shapes = []
    for rows, *sides in _DIVISORS:
        sides.insert(axis, rows)
        shapes.append(tuple(map(ceil_div, usual, sides)))
    return shapes


def cost_in(shape: Sequence[int], sides: Sequence[int], overhead: float) -> float:
    """Return what it takes to cover a box with calls of one shape, in voxels."""
    return math.prod(map(ceil_div, sides, shape)) * (math.prod(shape) + overhead)
