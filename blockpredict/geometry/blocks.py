"""The grid of blocks that covers an array. Everything here is in whole voxels and in z, y, x."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

Flags = NDArray[np.bool_]  # one for each block of a grid
Triple = tuple[int, int, int]


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def triple(values: Sequence[int]) -> Triple:
    z, y, x = values
    return int(z), int(y), int(x)


def slices_of(roi: Roi, within: Roi) -> tuple[slice, ...]:
    """Return the slices that select `roi` from an array that holds `within`."""
    return tuple((roi - within.offset).to_slices())


@dataclass(frozen=True)
class BlockGrid:
    """The blocks that cover an array, numbered in C order."""

    shape: Triple
    block_shape: Triple

    @property
    def counts(self) -> Triple:
        return triple([ceil_div(n, b) for n, b in zip(self.shape, self.block_shape, strict=True)])

    def __len__(self) -> int:
        return math.prod(self.counts)

    def roi(self, index: int) -> Roi:
        rest, x = divmod(index, self.counts[2])
        begin = Coordinate(*divmod(rest, self.counts[1]), x) * Coordinate(self.block_shape)
        return Roi(begin, self.block_shape).intersect(Roi((0, 0, 0), self.shape))
