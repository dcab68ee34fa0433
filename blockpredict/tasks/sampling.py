"""Choosing a small part of a job to try it on."""

from collections.abc import Sequence

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Triple, triple
from blockpredict.plans import Plan
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.sources import Sources


def centre_of_work(plan: Plan, sources: Sources, masked: NDArray[np.bool_]) -> Triple:
    """Return the output voxel in the middle of the mask, or of the ROI if there is no mask."""
    mask, grid = sources.mask_on(plan), plan.grid()
    if mask is None:
        return triple([length // 2 for length in plan.shape])
    cell = _most_central(~masked.reshape(grid.counts))
    return centre_of_block(plan, mask, grid.roi(int(np.ravel_multi_index(cell, grid.counts))))


def centre_of_block(plan: Plan, mask: Mask | None, block: Roi) -> Triple:
    """Return a voxel in the middle of what a block has of the mask, which may be nothing."""
    slabs = plan.slabs(block)
    for number in sorted(range(len(slabs)), key=lambda number: abs(number - len(slabs) // 2)):
        if mask and (inside := mask.read(slabs[number] + plan.corner)).any():
            return triple(slabs[number].offset + Coordinate(_most_central(inside)))
    return triple(block.offset + block.shape // 2)


def _most_central(flags: NDArray[np.bool_]) -> tuple[int, ...]:
    """Return the index of a central true flag: the median plane, then row, then column."""
    if flags.ndim == 0:
        return ()
    counts = np.count_nonzero(flags.reshape(len(flags), -1), axis=1).cumsum()
    index = int(np.searchsorted(counts, counts[-1] // 2, side="right"))
    return index, *_most_central(flags[index])


def region_around(plan: Plan, centre: Triple, shape: Sequence[int]) -> Roi:
    """Return a region around `centre`, moved and cropped to lie inside the output array."""
    size = np.minimum(shape, plan.shape)
    return Roi(np.clip(np.subtract(centre, size // 2), 0, plan.shape - size), size)
