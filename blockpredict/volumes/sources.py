"""The volumes of a job, each opened on first use."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any, Self

from blockpredict.config import Config, VolumeConfig, key_of
from blockpredict.errors import StopRunError
from blockpredict.plans import Plan, SourcePlan
from blockpredict.storage.locations import plain_location
from blockpredict.volumes.alignment import aligned
from blockpredict.volumes.grown_mask import GrownMask
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.mask_values import as_labels
from blockpredict.volumes.measured import MeasuredVolume
from blockpredict.volumes.opening import open_volume, wrap_stored
from blockpredict.volumes.pyramid import coarse_level
from blockpredict.volumes.stored import StoredArray
from blockpredict.volumes.volume import Volume

_SAMPLE_STRIDE = 13


class Sources:
    """Opens a job's inputs and its mask. The Python API sets them to live objects instead."""

    def __init__(
        self, config: Config, kept: dict[str, Any], expected: Mapping[str, StoredArray] = {}
    ) -> None:
        """`kept` outlives the job, for what the next one may use again, such as a loaded model.

        `expected` has the arrays that earlier jobs have yet to write, by path. A plan made from
        them describes the job, but can't be run.
        """
        self.config, self.kept, self._expected = config, kept, expected
        self._measured: dict[str, MeasuredVolume] = {}  # those at other time points share it

    @cached_property
    def inputs(self) -> Sequence[Volume]:
        inputs = self.config.input
        given = [self._open(c, key_of("input", i, len(inputs))) for i, c in enumerate(inputs)]
        given[1:] = map(aligned, given[1:], repeat(given[0].info), inputs[1:])
        return self._as_fed(given)

    def _as_fed(self, inputs: Sequence[Volume]) -> Sequence[Volume]:
        """Return the inputs as the task reads them."""
        return inputs

    @cached_property
    def mask(self) -> Volume | None:
        if not (setting := self.config.mask):
            return None
        first = self.inputs[0].info.as_given
        return aligned(as_labels(self._open(setting, "mask")), first, setting)

    def measured(self, key: str) -> MeasuredVolume:
        """Return one of the config's `measured` volumes."""
        if key not in self._measured:
            setting, first = self.config.measured[key], self.inputs[0]
            volume = self._open(setting.model_copy(update={"time": setting.time or 0}), key)
            volume = aligned(volume, first.info.as_given, setting)
            self._measured[key] = MeasuredVolume(volume, setting, first, self.config.input[0])
        return self._measured[key]

    def at(self, plan: Plan, time: int) -> Self:
        """Return the same open volumes at one of a plan's time points. Only `self` is closed."""
        if not plan.time_points:
            return self
        rows = zip(self.inputs, plan.time_points[time].times, strict=True)
        other = copy.copy(self)
        other.inputs, other.mask = [volume.at_time(each) for volume, each in rows], self.mask
        return other

    def planned_mask(self, plan: Plan) -> Volume | None:
        """Return the mask's volume, in the place where the run has it."""
        return _as_planned(self.mask, plan.mask) if self.mask and plan.mask else None

    def mask_on(self, plan: Plan) -> Mask | None:
        """Return the mask in output voxels from the first input's corner, whatever the ROI."""
        threshold = self.config.mask.threshold if self.config.mask else None
        return _on_output_grid(self.planned_mask(plan), plan, threshold)

    def coarse_mask_on(self, plan: Plan, most_bytes: int) -> Mask | None:
        """Return the same for a level of the mask's pyramid, if it has one of at most that size."""
        mask = self.planned_mask(plan)
        if mask is None or self.config.mask is None:
            return None
        level = coarse_level(mask, self.config.mask, most_bytes)
        # A coarse level holds means, so its fractions are no reason to refuse.
        return _on_output_grid(level, plan, self.config.mask.threshold or 0)

    def check_volumes(self, plan: Plan) -> None:
        """Stop if an input or the mask is not the planned one."""
        volumes = zip([*self.inputs, self.mask], [*plan.inputs, plan.mask], strict=True)
        for volume, planned in volumes:
            if volume and planned and not _is_same(_as_planned(volume, planned), planned):
                raise StopRunError(
                    f"{planned.info.location} was replaced after the run was planned. Restore it."
                )

    def close(self) -> None:
        """Close the volumes. The next use opens them again."""
        for volume in [*self.__dict__.pop("inputs", ()), self.__dict__.pop("mask", None)]:
            if volume:
                volume.close()
        while self._measured:
            self._measured.popitem()[1].volume.close()

    def _open(self, config: VolumeConfig, key: str) -> Volume:
        expected = self._expected.get(plain_location(str(config.path)))
        return wrap_stored(expected, config, key) if expected else open_volume(config, key)


def source_plan(volume: Volume) -> SourcePlan:
    """Return what a plan holds of any input or mask."""
    return SourcePlan(info=volume.info, sample=_sample(volume), recipe=recipe_in(volume))


def recipe_in(volume: Volume) -> str | None:
    """Return the recipe of the job whose output a volume is."""
    holders = [volume.attributes, *(ancestor.attributes for ancestor in volume.ancestors[:1])]
    records = (holder.get("blockpredict") for holder in holders if volume.info.run_id)
    return next((r["recipe"] for r in records if isinstance(r, dict) and "recipe" in r), None)


def _sample(volume: Volume) -> tuple[str | None, ...]:
    return tuple(volume.sample_digest(_SAMPLE_STRIDE))


def _as_planned(volume: Volume, planned: SourcePlan) -> Volume:
    return volume.with_info(volume.info.placed_as(planned.info))


def _on_output_grid(volume: Volume | None, plan: Plan, threshold: float | None) -> Mask | None:
    if volume is None:
        return None
    first, margin = plan.base, plan.config.mask.margin_zyx if plan.config.mask else (0, 0, 0)
    given = volume, plan.voxel_size, first.offset, first.units, first.ndim, threshold
    return GrownMask(*given, margin=margin) if any(margin) else Mask(*given)


def _is_same(volume: Volume, planned: SourcePlan) -> bool:
    pairs = zip(planned.sample, _sample(volume), strict=False)
    return volume.info.identity == planned.info.identity and not any(
        old and new and old != new for old, new in pairs
    )
