"""The grid of blocks that covers an array. Everything here is in whole voxels and in z, y, x."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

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
    """The blocks that cover an array, numbered in C order, one time point after another."""

    shape: Triple
    block_shape: Triple
    times: int = 1

    @cached_property
    def counts(self) -> Triple:
        return triple([ceil_div(n, b) for n, b in zip(self.shape, self.block_shape, strict=True)])

    @property
    def per_time(self) -> int:
        return math.prod(self.counts)

    def __len__(self) -> int:
        return self.times * self.per_time

    def time(self, index: int) -> int:
        return index // self.per_time

    def roi(self, index: int) -> Roi:
        rest, x = divmod(index % self.per_time, self.counts[2])
        begin = Coordinate(*divmod(rest, self.counts[1]), x) * Coordinate(self.block_shape)
        return Roi(begin, self.block_shape).intersect(Roi((0, 0, 0), self.shape))

    def cells(self, flags: Flags) -> Flags:
        """Return a view of a flag for each block, with the axes t, z, y, x."""
        return flags.reshape(self.times, *self.counts)

    def reaching(self, boxes: Sequence[Roi], reach: Callable[[Roi], Roi]) -> Flags:
        """Return the blocks of one time point whose `reach` meets any of the boxes.

        `reach` must treat the axes one by one, so that it can be asked for whole layers of blocks.
        """
        layers = []
        for axis, side in enumerate(self.block_shape):
            starts = np.outer(range(0, self.shape[axis], side), np.arange(3) == axis)
            shape = np.where(np.arange(3) == axis, side, self.shape)
            reached = [reach(Roi(at, np.minimum(shape, self.shape - at))) for at in starts]
            layers.append(
                np.array([((0, 0, 0),) * 2 if r.empty else (r.begin, r.end) for r in reached])
            )
        flags = np.zeros(self.counts, bool)
        for box in boxes:
            meets = (((e[:, 0] < box.end) & (e[:, 1] > box.begin)).all(1) for e in layers)
            flags[np.ix_(*meets)] = True
        return flags.ravel()


def slabs_of(block: Roi, axis: int, rows: int | None) -> list[Roi]:
    """Cut a block into slabs of so many rows, in order. Only the last may be thinner."""
    if rows is None:
        return [block]
    slabs = []
    for first in range(block.begin[axis], block.end[axis], rows):
        offset, shape = list(block.offset), list(block.shape)
        offset[axis], shape[axis] = first, min(rows, block.end[axis] - first)
        slabs.append(Roi(offset, shape))
    return slabs
