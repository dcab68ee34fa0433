"""Covering the active cells of a cross-section with a few boxes."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from blockpredict.engine.sweep.boxes import Box, around, with_rows


def cover(
    box: Box,
    axes: Sequence[int],
    active: NDArray[np.bool_],
    cell: int,
    cost: Callable[[Box], float],
) -> tuple[list[Box], list[Box]]:
    """Cut a box into cheap boxes that hold all active cells, and the rest.

    The cells start at the box's corner, and are `cell` voxels wide along the two `axes`.
    """
    used = [np.flatnonzero(active.any(1 - index)) for index in range(2)]
    if not len(used[0]):
        return [], [box]
    tight = box
    for axis, own in zip(axes, used, strict=True):
        begin, end = box[axis]
        first, stop = begin + cell * int(own[0]), begin + cell * (int(own[-1]) + 1)
        tight = with_rows(tight, axis, first, min(end, stop))
    active = active[used[0][0] : used[0][-1] + 1, used[1][0] : used[1][-1] + 1]
    whole, rest = cost(tight), around(tight, box)
    one_call = cost(tuple((0, 1) for _ in box))
    if whole * (1 - np.count_nonzero(active) / active.size) > one_call:
        index, cut = _cut(used)
        axis, (begin, end) = axes[index], tight[axes[index]]
        ranges = (begin, begin + cell * cut), (begin + cell * cut, end)
        first_half, second_half = (
            cover(with_rows(tight, axis, *own), axes, cells, cell, cost)
            for own, cells in zip(ranges, np.split(active, [cut], index), strict=True)
        )
        if sum(map(cost, boxes := first_half[0] + second_half[0])) < whole:
            return boxes, rest + first_half[1] + second_half[1]
    return [tight], rest


def _cut(used: Sequence[NDArray[np.intp]]) -> tuple[int, int]:
    """Return an axis and a cell: at the widest gap, or else halfway, which leaves rows long."""
    gaps = [np.diff(own, prepend=own[0]) for own in used]
    index = int(gaps[1].max() > gaps[0].max())
    if gaps[index].max() > 1:
        return index, int(used[index][gaps[index].argmax()] - used[index][0])
    return 0, len(used[0]) // 2
