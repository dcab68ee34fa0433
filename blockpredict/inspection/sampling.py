"""Choosing a small part of a job to try."""

from collections.abc import Sequence

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry import Triple, triple
from blockpredict.plan_file import Plan
from blockpredict.sources import Sources


def centre_of_work(plan: Plan, sources: Sources, masked: NDArray[np.bool_]) -> Triple:
    """The middle of the ROI, or a voxel in the middle of the mask, in the output array."""
    mask, grid = sources.mask_on(plan), plan.grid()
    if mask is None:
        return triple([length // 2 for length in plan.shape])
    cell = _most_central(~masked.reshape(grid.counts))
    block = grid.roi(int(np.ravel_multi_index(cell, grid.counts)))
    return triple(block.offset + Coordinate(_most_central(mask.read(block + plan.corner))))


def _most_central(flags: NDArray[np.bool_]) -> tuple[int, ...]:
    """The median plane of those set, then its median row, then that row's median."""
    if flags.ndim == 0:
        return ()
    counts = np.count_nonzero(flags.reshape(len(flags), -1), axis=1).cumsum()
    index = int(np.searchsorted(counts, counts[-1] // 2, side="right"))
    return index, *_most_central(flags[index])


def region_around(plan: Plan, centre: Triple, shape: Sequence[int]) -> Roi:
    """Moved, and if need be cut, to lie inside the output array."""
    size = np.minimum(shape, plan.shape)
    return Roi(np.clip(np.subtract(centre, size // 2), 0, plan.shape - size), size)


def with_plain_values(plan: Plan) -> Plan:
    """Outputs as they are before argmax and quantising."""
    plain = {"dtype": "float32", "range": None, "argmax": False}
    outputs = tuple(output.model_copy(update=plain) for output in plan.outputs)
    return plan.model_copy(update={"outputs": outputs})
