"""Which blocks a mask leaves out."""

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.errors import VolumeError
from blockpredict.plan_file import Plan
from blockpredict.quantities import format_list
from blockpredict.sources import Sources


def masked_blocks(plan: Plan, sources: Sources) -> NDArray[np.bool_]:
    """True for each block of level 0 that is wholly outside the mask."""
    mask = sources.mask_on(plan)
    if mask is None or plan.mask is None:
        return np.zeros(len(plan.grid()), bool)
    occupied = mask.occupied_blocks(Roi(plan.begin, plan.shape), plan.block_shape)
    if not occupied.any():
        facts = plan.mask.facts
        raise VolumeError(
            "The mask is 0 or absent in the whole region to predict.\n"
            f"  mask:   shape {list(facts.shape)}, voxel size {format_list(facts.voxel_size)}, "
            f"offset {format_list(facts.offset)} {facts.units or ''}\n"
            f"  output: shape {list(plan.shape)}, voxel size {format_list(plan.voxel_size)}, "
            f"offset {format_list(plan.offset)} {plan.units or ''}\n"
            "Check roi, or correct mask.voxel_size, mask.offset and mask.units."
        )
    return ~occupied.ravel()
