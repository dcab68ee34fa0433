"""The ROI of each step of a chain: the last steps cover the one at the top, earlier ones more.

A step that reads a part of a volume must see what it would see in the whole. So the part has room
for its context, and its ends lie on the step's pooling grid.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.config import Config, RoiConfig
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.regridding import source_of
from blockpredict.geometry.units import convert
from blockpredict.geometry.volume_info import FULL_HEADERS_VERSION, VolumeFacts
from blockpredict.jobs import migrations
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.job import Job, Jobs
from blockpredict.outputs.expected import expected_arrays
from blockpredict.plans import Floats, Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.tasks import region
from blockpredict.tasks.predict.output_grid import output_grid
from blockpredict.volumes.alignment import was_moved
from blockpredict.volumes.normalization import is_measured
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.stored import StoredArray

OpenSources = Callable[[Config, Mapping[str, StoredArray]], Sources]
_SLACK = 1e-4  # of a voxel


@dataclass(frozen=True)
class _Grid:
    """Voxels in physical space."""

    shape: Triple
    voxel_size: Floats
    offset: Floats
    units: str | None

    @classmethod
    def of(cls, source: VolumeFacts | Plan) -> "_Grid":
        return cls(source.shape, source.voxel_size, source.offset, source.units)

    def covering(self, roi: Roi, other: "_Grid") -> Roi:
        """Return our voxels that cover those of `other`, as far as we have them."""
        begin, end = self._position(roi.begin, other), self._position(roi.end, other)
        low = Coordinate(math.floor(value + _SLACK) for value in begin)
        high = Coordinate(math.ceil(value - _SLACK) for value in end)
        return Roi(low, high - low).intersect(Roi((0, 0, 0), self.shape))

    def _position(self, voxel: Coordinate, other: "_Grid") -> list[float]:
        rows = zip(voxel, other.voxel_size, other.offset, self.voxel_size, self.offset, strict=True)
        return [
            (convert(start + index * size, other.units, self.units) - own_start) / own_size
            for index, size, start, own_size, own_start in rows
        ]


def config_of(jobs: Jobs, job: Job) -> Config:
    """Return a job's config with the ROI that it must cover."""
    if not job.shares_roi:
        return job.config
    if job.grown_roi is None:
        job.grown_roi = _Chain(functools.partial(jobs.sources, job)).roi_of(job)
    return job.config.model_copy(update={"roi": job.grown_roi})


class _Chain:
    """Plans steps as if on the whole volume, and works backward from the last ones."""

    def __init__(self, open_sources: OpenSources) -> None:
        self._open_sources = open_sources
        self._plans: dict[Job, Plan] = {}
        self._regions: dict[Job, Roi] = {}

    def roi_of(self, job: Job) -> RoiConfig:
        plan = self._whole_plan(job)
        roi = _in_world(self._region(job), _Grid.of(plan), plan.base)
        root = self._first_step_behind(job)
        stored = (
            migrations.read_plan(RunFolder(root.config.run_folder)) if root is not job else None
        )
        if stored is None or stored.first_version >= FULL_HEADERS_VERSION:
            return roi
        # That run keeps the placement that it began with, and so does all that is made from it.
        now, then = (each.inputs[0].facts.as_given for each in (self._whole_plan(root), stored))
        return _moved(roi, now, then)

    def _first_step_behind(self, job: Job) -> Job:
        """Follow a step's first input back to the step that reads raw data."""
        location = self._whole_plan(job).inputs[0].facts.location
        for source in job.earlier:
            if location in expected_arrays(self._whole_plan(source)):
                return self._first_step_behind(source)
        return job

    def _whole_plan(self, job: Job) -> Plan:
        """Return a plan whose output is all that the step can make."""
        if job not in self._plans:
            expected: dict[str, StoredArray] = {}
            for source in job.earlier:
                expected |= expected_arrays(self._whole_plan(source))
            self._plans[job] = self._draft(job, expected)
        return self._plans[job]

    def _draft(self, job: Job, expected: Mapping[str, StoredArray]) -> Plan:
        config = job.config
        sources = self._open_sources(config, expected)
        try:
            if job.shares_roi:  # another input need not cover more than the ROI
                first = sources.inputs[0].facts.as_given
                top = self._top_roi(job, _Grid.of(first))
                roi = _in_world(top, _Grid.of(first), first)
                sources.config = config.model_copy(update={"roi": roi})
            plan = Drafts(sources).outline
        finally:
            sources.close()
        return _on_whole_input(plan) if job.shares_roi else plan

    def _top_roi(self, job: Job, grid: _Grid) -> Roi:
        """Return the voxels of a grid that cover the ROI at the top of the config."""
        sources = self._open_sources(job.first_step or job.config, {})
        try:
            facts = sources.inputs[0].facts.as_given
        finally:
            sources.close()
        begin, shape = region.output_region(job.config.roi, facts, [AxisGeometry()] * 3)
        covered = grid.covering(Roi(begin, shape), _Grid.of(facts))
        if covered.empty:
            raise ConfigError(f"roi lies outside the first input of {job.name}. Correct it.")
        return covered

    def _region(self, job: Job) -> Roi:
        """Return the voxels of the whole plan's output that must be made."""
        if job not in self._regions:
            grid = _Grid.of(self._whole_plan(job))
            if not job.shares_roi:
                self._regions[job] = Roi((0, 0, 0), grid.shape)
            elif not job.readers:
                self._regions[job] = self._top_roi(job, grid)
            else:
                self._regions[job] = self._region_for_readers(job, grid)
        return self._regions[job]

    def _region_for_readers(self, job: Job, grid: _Grid) -> Roi:
        paths = expected_arrays(self._whole_plan(job)).keys()
        needed, period = Roi((0, 0, 0), (0, 0, 0)), [1, 1, 1]
        for reader in job.readers:
            plan = self._whole_plan(reader)
            volumes = [each.facts for each in (*plan.inputs, plan.mask) if each]
            own = [facts for facts in volumes if facts.location in paths]
            if any(was_moved(facts.as_given) for facts in own):  # the two share no coordinates
                return Roi((0, 0, 0), grid.shape)
            outputs = self._whole_plan(job).outputs
            if plan.config.model.voxel_size and any(
                output.levels > 1 and facts.location.startswith(output.path)
                for output in outputs
                for facts in own
            ):
                raise ConfigError(
                    f"{reader.name} has model.voxel_size, and may read a coarser level of "
                    f"{job.name}, so the two can't share the roi at the top. Remove "
                    f"output.levels from {job.name}, or give each step its own roi."
                )
            first, seen = plan.inputs[0].facts, _seen(plan, self._region(reader), own)
            needed = needed.union(grid.covering(seen, _Grid.of(first)))
            if any(facts.resampled for facts in own):
                needed = needed.union(source_of(axis_maps(grid, first), seen))
            for facts in own:
                period = list(map(math.lcm, period, _period(plan, facts, grid)))
        needed = needed.union(self._top_roi(job, grid))
        step, length = Coordinate(period), Coordinate(grid.shape)
        # The far end too, since a mirrored pass counts from there.
        begin = needed.begin - needed.begin % step
        end = needed.end + (length - needed.end) % step
        return Roi(begin, end - begin)


def _seen(plan: Plan, made: Roi, volumes: list[VolumeFacts]) -> Roi:
    """Return the voxels of a step's first input on which its output in `made` depends."""
    first = _Grid.of(plan.inputs[0].facts)
    settings = zip(plan.config.input, plan.inputs, strict=True)
    measured = [
        is_measured(setting.normalize) for setting, source in settings if source.facts in volumes
    ]
    if any(measured) or plan.model.statistics is not None:  # statistics are of the whole input
        return Roi((0, 0, 0), first.shape)
    if plan.model.axes[-1].spreads:  # where its tiles lie depends on the input's whole length
        return Roi((0, 0, 0), first.shape)
    # A fixed tile's result depends on all of it, and the last one is moved to end with the volume.
    more = Coordinate(
        max(2 * axis.min_size * axis.is_fixed for axis in plan.planes.geometries(i))
        for i in range(3)
    )
    return region.seen_by(plan, made).grow(more, more)


def _period(plan: Plan, volume: VolumeFacts, grid: _Grid) -> list[int]:
    """Return by how many voxels of `grid` a volume can be cut, and still be tiled the same."""
    periods = []
    for index, each in enumerate(axis_maps(grid, volume)):
        # Resampling counts from the corner, so a cut must be on a voxel's edge of both grids.
        ratio = each.ratio if volume.resampled else each.ratio.limit_denominator(4096)
        axes = plan.planes.geometries(index)
        step = math.lcm(*(axis.period(plan.config.model.overlap) for axis in axes))
        periods.append((step * ratio).numerator)
    return periods


def _on_whole_input(plan: Plan) -> Plan:
    config = plan.config.model_copy(update={"roi": None})
    grid = output_grid(config, plan.inputs[0].facts, plan.model.axes)
    levels = region.pyramid(grid.shape, grid.voxel_size, len(plan.levels))
    return plan.model_copy(update={"begin": grid.begin, "offset": grid.offset, "levels": levels})


def _moved(roi: RoiConfig, old: VolumeFacts, new: VolumeFacts) -> RoiConfig:
    """Return the same voxels of a volume under another placement of it."""
    axes = slice(-old.ndim, None)
    scale = np.divide(new.voxel_size, old.voxel_size)[axes]
    offset = np.subtract(roi.offset, old.offset[axes]) * scale + new.offset[axes]
    return RoiConfig(offset=offset.tolist(), shape=(scale * roi.shape).tolist(), units="world")


def _in_world(roi: Roi, grid: _Grid, first: VolumeFacts) -> RoiConfig:
    """Return voxels of a grid as a config's `roi`, cut off where the first input ends."""
    offset, shape = [], []
    for axis in range(3 - first.ndim, 3):
        size, start = grid.voxel_size[axis], grid.offset[axis]
        last = first.offset[axis] + first.shape[axis] * first.voxel_size[axis]
        offset.append(start + roi.begin[axis] * size)
        shape.append(min(start + roi.end[axis] * size, last) - offset[-1])
    return RoiConfig(offset=tuple(offset), shape=tuple(shape), units="world")
