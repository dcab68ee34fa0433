"""The mask of each step of a chain: the last steps have the one at the top, earlier ones more.

Inside the mask, a later step must read what it would read if no earlier step had one.
"""

import math
from fractions import Fraction

from blockpredict.config import MaskConfig
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.grid import Placed, axis_maps
from blockpredict.jobs.job import Job
from blockpredict.jobs.whole_plans import Reading, WholePlans
from blockpredict.plans import Plan
from blockpredict.tasks.task import task_named


def grown_mask(job: Job, plans: WholePlans) -> MaskConfig | None:
    """Return a step's mask with the margin that its readers need, or None if they need all."""
    mask = job.config.mask
    if not (mask and job.shares_mask and job.readers):
        return mask
    margin = _margin(job, mask, plans)
    if margin is None:
        return None
    if margin == mask.margin_zyx:
        return mask
    return mask.model_copy(update={"margin": margin[-plans.of(job).ndim :]})


def _margin(job: Job, top: MaskConfig, plans: WholePlans) -> Triple | None:
    """Return how far around the top mask a step's output is needed. None stands for everywhere."""
    own, is_local = job.config.mask, task_named(job.config.task).is_local
    margin = own.margin_zyx if own and _is_same(own, top) else (0, 0, 0)
    if own and _is_same(own, top) and not job.shares_mask:
        return margin  # a step keeps a mask of its own
    for reader in job.readers:
        reading = plans.reading(reader, job)
        if not (reading.inputs or is_local):
            continue  # the objects inside the top mask are the reader's mask
        if job in reader.only_measures and not _has_mask(reader, top):
            return None
        theirs = _margin(reader, top, plans)
        if theirs is None or not _is_near(job, reading, top, plans):
            return None
        needed = (_distance(plans.of(job), reading, axis, theirs[axis]) for axis in range(3))
        margin = triple(list(map(max, margin, needed)))
    return margin


def _is_near(job: Job, reading: Reading, top: MaskConfig, plans: WholePlans) -> bool:
    """Whether all that a reader takes from a step lies near the top mask, and is made there."""
    if reading.is_moved:
        return False
    if not reading.inputs:
        return True
    mask, own, theirs = reading.plan.config.mask, plans.of(job).mask, reading.plan.mask
    if reading.needs_all or not (mask and theirs and _is_same(mask, top)):
        return False
    # Each step lays the mask on its own first input.
    maps = axis_maps(own.info, theirs.info) if own and job.shares_mask else []
    return task_named(job.config.task).is_local and all(m.copies and not m.start for m in maps)


def _has_mask(job: Job, mask: MaskConfig) -> bool:
    return job.config.mask is not None and _is_same(job.config.mask, mask)


def _is_same(one: MaskConfig, other: MaskConfig) -> bool:
    free = {"margin", "assume_unchanged"}
    return one.model_dump(exclude=free) == other.model_dump(exclude=free)


def _distance(plan: Plan, reading: Reading, axis: int, margin: int) -> int:
    """Return how far a reader looks for its output within `margin`, in the plan's output voxels."""
    if axis < 3 - plan.ndim:
        return 0
    reader = reading.plan
    volumes = [reader.inputs[0].info, *(info.as_given for info in reading.volumes)]
    grids: list[Placed] = [reader, *volumes]
    maps = [axis_maps(plan, grid)[axis] for grid in grids]
    made, fed, *given = (each.ratio for each in maps)
    distance: Fraction = margin * made
    if reading.inputs:
        distance += reading.reach.context[axis] * fed
    if reading.mask and reader.config.mask:
        distance += reader.config.mask.margin_zyx[axis] * made
    if not all(each.copies for each in maps):
        # The voxels of other grids overlap ours only in part. A resampled one is interpolated
        # between those of a pyramid's level, which are no larger than it or than the given ones.
        distance += made + 3 * fed + 2 * max(given)
    return math.ceil(distance)
