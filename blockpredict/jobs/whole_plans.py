"""The steps of a chain, planned as if each covered its whole input, and before any has run."""

import contextlib
from dataclasses import dataclass

from funlib.geometry import Roi

from blockpredict.config import RoiConfig, VolumeConfig
from blockpredict.errors import ConfigError
from blockpredict.geometry.grid import Placed, axis_maps
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.regridding import covering
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.job import Job, Jobs
from blockpredict.outputs.expected import expected_arrays
from blockpredict.plans import Plan
from blockpredict.tasks import region
from blockpredict.tasks.task import Reach
from blockpredict.volumes.alignment import was_moved
from blockpredict.volumes.opening import wrap_stored
from blockpredict.volumes.stored import StoredArray


@dataclass(frozen=True)
class Reading:
    """How a step reads the outputs of an earlier one."""

    plan: Plan  # of the reader
    reach: Reach
    inputs: list[VolumeInfo]  # those outputs, as its inputs
    mask: VolumeInfo | None  # and as its mask
    is_measured: bool  # whether it normalises one of them by its statistics
    is_moved: bool  # whether it takes one to lie elsewhere, so that the two share no coordinates

    @property
    def volumes(self) -> list[VolumeInfo]:
        return [*self.inputs, *filter(None, [self.mask])]

    @property
    def needs_all(self) -> bool:
        return self.is_measured or self.reach.is_global


class WholePlans:
    """Plans each step once. The output of a plan is all that its step can make."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._planned: dict[Job, tuple[Plan, Reach]] = {}

    def of(self, job: Job) -> Plan:
        if job not in self._planned:
            self._planned[job] = self._plan(job)
        return self._planned[job][0]

    def reading(self, reader: Job, earlier: Job) -> Reading:
        plan, arrays = self.of(reader), expected_arrays(self.of(earlier))
        rows = zip(plan.config.input, plan.inputs, strict=True)
        inputs = [(setting, source) for setting, source in rows if source.info.location in arrays]
        read: list[tuple[VolumeConfig, VolumeInfo]] = [(s, each.info) for s, each in inputs]
        mask = plan.mask.info if plan.mask and plan.mask.info.location in arrays else None
        read += [(plan.config.mask, mask)] if mask and plan.config.mask else []
        return Reading(
            plan,
            self._planned[reader][1],
            [source.info for _, source in inputs],
            mask,
            any(s.is_measured or source.normalization.is_measured for s, source in inputs),
            # The numbers of replaced sections count from the corner of the whole output.
            any(s.replacements or _is_moved(s, info, arrays[info.location]) for s, info in read),
        )

    def top_roi(self, job: Job, grid: Placed) -> Roi:
        """Return the voxels of a grid that cover the ROI at the top of the config."""
        with contextlib.closing(self._jobs.sources(job, job.first_step or job.config)) as sources:
            info = sources.inputs[0].info.as_given
        begin, shape = region.output_region(job.config.roi, info, [AxisGeometry()] * 3)
        covered = voxels_covering(grid, Roi(begin, shape), info)
        if covered.empty:
            raise ConfigError(f"roi lies outside the first input of {job.name}. Correct it.")
        return covered

    def _plan(self, job: Job) -> tuple[Plan, Reach]:
        expected: dict[str, StoredArray] = {}
        for earlier in job.earlier:
            expected |= expected_arrays(self.of(earlier))
        with contextlib.closing(self._jobs.sources(job, job.config, expected)) as sources:
            if job.shares_roi:  # another input need not cover more than the ROI
                first = sources.inputs[0].info.as_given
                roi = in_world(self.top_roi(job, first), first, first)
                sources.config = job.config.model_copy(update={"roi": roi})
            drafts = Drafts(sources)
            plan = _on_whole_input(drafts.outline) if job.shares_roi else drafts.outline
            return plan, drafts.task.reach(plan, sources)


def voxels_covering(grid: Placed, roi: Roi, other: Placed) -> Roi:
    """Return the voxels of `grid` that cover those of `other`, as far as it has them."""
    return covering(axis_maps(other, grid), roi).intersect(Roi((0, 0, 0), grid.shape))


def in_world(roi: Roi, grid: Placed, first: VolumeInfo) -> RoiConfig:
    """Return voxels of a grid as a config's `roi`, cut off where the first input ends."""
    offset, shape = [], []
    for axis in range(3 - first.ndim, 3):
        size, start = grid.voxel_size[axis], grid.offset[axis]
        last = first.offset[axis] + first.shape[axis] * first.voxel_size[axis]
        offset.append(start + roi.begin[axis] * size)
        shape.append(min(start + roi.end[axis] * size, last) - offset[-1])
    return RoiConfig(offset=tuple(offset), shape=tuple(shape), units="world")


def _on_whole_input(plan: Plan) -> Plan:
    base = plan.base
    plan = plan.model_copy(update={"begin": (0, 0, 0), "offset": base.offset})
    z, y, x = covering(axis_maps(base, plan), Roi((0, 0, 0), base.shape)).shape
    levels = region.levels_of((z, y, x), plan.voxel_size, plan.config.output)
    return plan.model_copy(update={"levels": levels})


def _is_moved(setting: VolumeConfig, info: VolumeInfo, array: StoredArray) -> bool:
    """Whether a step reads an output in another place than that in which it was written."""
    plain = VolumeConfig(path=setting.path, time=0)
    maps = axis_maps(wrap_stored(array, plain, "input").info, info.as_given)
    is_shifted = not all(each.copies and not each.start for each in maps)
    return is_shifted or was_moved(info.as_given) or not info.as_given.axes_as_guessed
