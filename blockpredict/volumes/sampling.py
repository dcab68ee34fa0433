"""Choosing boxes, deterministically, that cover a small volume or sample a large one."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

Shape = tuple[int, ...]

# Steps of an additive sequence that spreads evenly over a cube, and is the same everywhere.
_STEPS = (0.8191725133961645, 0.6710436067037893, 0.5497004779019703)


def grid_of(shape: Sequence[int], box: Sequence[int]) -> Shape:
    """Return how many boxes it takes to cover `shape` along each axis."""
    return tuple(-(-length // side) for length, side in zip(shape, box, strict=True))


def capped(box: Sequence[int], voxels: int) -> Shape:
    """Halve the longest side of `box` until it has at most `voxels` voxels."""
    sides = list(box)
    while math.prod(sides) > max(voxels, 1):
        longest = sides.index(max(sides))
        sides[longest] = -(-sides[longest] // 2)
    return tuple(sides)


def grown(chunk: Sequence[int], shape: Sequence[int], voxels: int) -> Shape:
    """Return a box of at most `voxels` voxels: whole chunks, or a part of a larger chunk."""
    sides = list(capped(chunk, voxels))
    while math.prod(sides) * 2 <= voxels:
        short = [axis for axis in (2, 1, 0) if sides[axis] < shape[axis]]
        if not short:
            break
        sides[min(short, key=sides.__getitem__)] *= 2
    return tuple(sides)


def covering_boxes(shape: Sequence[int], chunk: Sequence[int], most: int) -> list[Roi]:
    """Split the volume into at most `most` boxes of whole chunks."""
    box = list(chunk)
    while math.prod(grid := grid_of(shape, box)) > most:
        box[grid.index(max(grid))] *= 2
    return [_box_at(cell, box, shape) for cell in itertools.product(*map(range, grid))]


def spread_boxes(shape: Sequence[int], box: Sequence[int], count: int) -> list[Roi]:
    """Pick at most `count` cells of the grid of boxes, spread evenly from the centre."""
    if math.prod(grid_of(shape, box)) <= count:
        return covering_boxes(shape, box, count)
    cells = {
        tuple(
            int((0.5 + index * step) % 1 * length) // side
            for step, length, side in zip(_STEPS, shape, box, strict=True)
        )
        for index in range(count)
    }
    return [_box_at(cell, box, shape) for cell in sorted(cells)]


def spread_cells(grid: Sequence[int], draws: int) -> NDArray[np.intp]:
    """Return the flat indices of distinct cells, in an order whose every start is spread evenly."""
    points = (0.5 + np.arange(draws)[:, None] * _STEPS) % 1 * grid
    cells: NDArray[np.intp] = np.ravel_multi_index(tuple(points.astype(np.intp).T), grid)
    return cells[np.sort(np.unique(cells, return_index=True)[1])]


def _box_at(cell: Sequence[int], box: Sequence[int], shape: Sequence[int]) -> Roi:
    begin = [index * side for index, side in zip(cell, box, strict=True)]
    return Roi(begin, [min(s, n - b) for s, n, b in zip(box, shape, begin, strict=True)])
