"""The ROI of each step of a chain: the last steps cover the one at the top, earlier ones more.

A step that reads a part of a volume must see what it would see in the whole. So the part has room
for its context, and its ends lie on the step's pooling grid.
"""

import math

from funlib.geometry import Coordinate, Roi

from blockpredict.config import RoiConfig
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.regridding import source_of
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.jobs.job import Job
from blockpredict.jobs.migrations.chains import roi_as_placed
from blockpredict.jobs.whole_plans import WholePlans, in_world, voxels_covering
from blockpredict.outputs.expected import expected_arrays
from blockpredict.plans import Plan
from blockpredict.storage.locations import plain_location
from blockpredict.tasks.task import task_named


def grown_roi(job: Job, plans: WholePlans) -> RoiConfig:
    """Return the ROI of a step that shares the one at the top."""
    plan, root = plans.of(job), _first_step_behind(job, plans)
    roi = in_world(_region(job, plans), plan, plan.base)
    return roi if root is job else roi_as_placed(roi, plans.of(root))


def _first_step_behind(job: Job, plans: WholePlans) -> Job:
    """Follow a step's first input back to the step that reads raw data."""
    location = plans.of(job).inputs[0].info.location
    for earlier in job.earlier:
        if location in expected_arrays(plans.of(earlier)):
            return _first_step_behind(earlier, plans)
    return job


def _region(job: Job, plans: WholePlans) -> Roi:
    """Return the voxels of the whole plan's output that must be made."""
    grid = plans.of(job)
    whole = Roi((0, 0, 0), grid.shape)
    if not job.shares_roi:
        return whole
    needed, period = plans.top_roi(job, grid), [1, 1, 1]
    for reader in job.readers:
        if job in reader.only_measures:
            needed = needed.union(voxels_covering(grid, _region(reader, plans), plans.of(reader)))
            continue
        reading = plans.reading(reader, job)
        plan, own = reading.plan, reading.volumes
        if reading.is_moved:
            return whole
        first = plan.inputs[0].info
        if reading.needs_all:
            seen = Roi((0, 0, 0), first.shape)
        else:
            _refuse_coarser_levels(job, grid, reader, own)
            seen = task_named(plan.task).needed_input(plan, _region(reader, plans) + plan.corner)
        needed = needed.union(voxels_covering(grid, seen, first))
        if any(info.resampled for info in own):
            needed = needed.union(source_of(axis_maps(grid, first), seen))
        for info in own:
            period = list(map(math.lcm, period, _period(reading.reach.period, info, grid)))
    step = Coordinate(period)
    # The far end too, since a mirrored pass counts from there.
    begin = needed.begin - needed.begin % step
    end = needed.end + (whole.end - needed.end) % step
    return Roi(begin, end - begin)


def _refuse_coarser_levels(job: Job, plan: Plan, reader: Job, read: list[VolumeInfo]) -> None:
    """Refuse a reader that may take a level of a pyramid, since the levels start at the ROI."""
    pyramids = {output.blocks_path for output in plan.outputs if output.levels > 1}
    if any(
        info.resampled and plain_location(info.location).startswith(tuple(pyramids))
        for info in read
    ):
        raise ConfigError(
            f"{reader.name} has model.voxel_size, and may read a coarser level of "
            f"{job.name}, so the two can't share the roi at the top. Remove "
            f"output.levels from {job.name}, or give each step its own roi."
        )


def _period(own: Triple, volume: VolumeInfo, grid: Plan) -> list[int]:
    """Return a reader's period on one of its volumes in voxels of `grid`."""
    periods = []
    for step, each in zip(own, axis_maps(grid, volume), strict=True):
        # Resampling counts from the corner, so a cut must be on a voxel's edge of both grids.
        ratio = each.ratio if volume.resampled else each.ratio.limit_denominator(4096)
        periods.append((step * ratio).numerator)
    return periods
