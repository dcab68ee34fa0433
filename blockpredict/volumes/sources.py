"""The volumes and the model of a job, each opened on first use."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING

from blockpredict.config import Config, VolumeConfig, key_of
from blockpredict.errors import StopRunError
from blockpredict.geometry.volume_info import FULL_HEADERS_VERSION
from blockpredict.models.trained_input import trained_input
from blockpredict.plans import Plan, SourcePlan
from blockpredict.volumes.alignment import aligned
from blockpredict.volumes.conditioned import as_trained
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.mask_values import as_labels
from blockpredict.volumes.opening import open_volume, wrap_stored
from blockpredict.volumes.pyramid import coarse_level
from blockpredict.volumes.resampled import at_model_voxel_size
from blockpredict.volumes.stored import StoredArray
from blockpredict.volumes.volume import Volume

if TYPE_CHECKING:
    from blockpredict.models.loaded import LoadedModel

_SAMPLE_STRIDE = 13  # a worker reads only a few of the plan's samples


class Sources:
    """Opens a job's volumes and model. The Python API sets them to live objects instead."""

    def __init__(
        self, config: Config, device: str = "cpu", expected: Mapping[str, StoredArray] = {}
    ) -> None:
        """`device` is where the model will run. Planning needs only the CPU.

        `expected` has the arrays that earlier jobs have yet to write, by path. A plan made from
        them describes the job, but can't be run.
        """
        self._config, self._device, self._expected = config, device, expected

    @cached_property
    def inputs(self) -> Sequence[Volume]:
        inputs, trained = self._config.input, trained_input(self._config.model)
        given = [self._open(c, key_of("input", i, len(inputs))) for i, c in enumerate(inputs)]
        given[1:] = map(aligned, given[1:], repeat(given[0].facts), inputs[1:])
        if trained:
            return as_trained(given, self._config, trained)
        return at_model_voxel_size(given, self._config)

    @cached_property
    def mask(self) -> Volume | None:
        if not (setting := self._config.mask):
            return None
        first = self.inputs[0].facts.as_given
        return aligned(as_labels(self._open(setting, "mask")), first, setting)

    @cached_property
    def model(self) -> "LoadedModel":
        from blockpredict.models.loaders import load_model  # torch takes seconds to import

        return load_model(self._config.model, self._device)

    def mask_on(self, plan: Plan) -> Mask | None:
        """Return the mask in output voxels from the first input's corner, whatever the ROI."""
        threshold = self._config.mask.threshold if self._config.mask else None
        return _on_output_grid(self._planned_mask(plan), plan, threshold)

    def coarse_mask_on(self, plan: Plan, most_bytes: int) -> Mask | None:
        """Return the same for a level of the mask's pyramid, if it has one of at most that size."""
        mask = self._planned_mask(plan)
        if mask is None or self._config.mask is None:
            return None
        level = coarse_level(mask, self._config.mask, most_bytes)
        # A coarse level holds means, so its fractions are no reason to refuse.
        return _on_output_grid(level, plan, self._config.mask.threshold or 0)

    def _planned_mask(self, plan: Plan) -> Volume | None:
        return _as_in_run(self.mask, plan.mask, plan) if self.mask and plan.mask else None

    def check_model(self, plan: Plan) -> None:
        """Stop if the model has changed, as when training rewrites a checkpoint."""
        if not self.model.has_digest(plan.model.digest):
            raise StopRunError(
                "The model's weights or source changed after the run was planned (hash "
                f"{plan.model.digest}, now {self.model.digest}). Restore them, and give the run a "
                "copy of the checkpoint that training does not rewrite."
            )

    def check_volumes(self, plan: Plan) -> None:
        """Stop if an input or the mask is not the planned one."""
        for volume, planned in zip(
            [*self.inputs, self.mask], [*plan.inputs, plan.mask], strict=True
        ):
            if (
                volume
                and planned
                and not _is_as_planned(_as_in_run(volume, planned, plan), planned)
            ):
                raise StopRunError(
                    f"{planned.facts.location} was replaced after the run was planned. Restore it."
                )

    def model_for(self, device: str) -> "LoadedModel":
        """Hand the model over to the engine. Some formats must be loaded again for a GPU."""
        earlier = self.__dict__.get("model")
        if device != self._device and self._config.model.file:
            self.release_model()
        self._device = device
        model = self.model
        self.release_model()
        if earlier and earlier.digest != model.digest:
            raise StopRunError(
                f"{self._config.model.file} changed after the run was planned. Restore it, and "
                "give the run a copy that training does not rewrite."
            )
        return model

    def release_model(self) -> None:
        self.__dict__.pop("model", None)

    def close(self) -> None:
        """Close the volumes and drop the model. The next use opens them again."""
        self.release_model()
        for volume in [*self.__dict__.pop("inputs", ()), self.__dict__.pop("mask", None)]:
            if volume:
                volume.close()

    def _open(self, config: VolumeConfig, key: str) -> Volume:
        expected = self._expected.get(str(config.path))
        return wrap_stored(expected, config, key) if expected else open_volume(config, key)


def _as_in_run(volume: Volume, planned: SourcePlan, plan: Plan) -> Volume:
    """Return a volume where the run has it. See `planning/corrections.py`."""
    if plan.first_version >= FULL_HEADERS_VERSION:
        return volume
    return volume.with_facts(volume.facts.placed_as(planned.facts))


def _on_output_grid(volume: Volume | None, plan: Plan, threshold: float | None) -> Mask | None:
    if volume is None:
        return None
    first = plan.base
    return Mask(volume, plan.voxel_size, first.offset, first.units, first.ndim, threshold)


def _is_as_planned(volume: Volume, planned: SourcePlan) -> bool:
    if volume.facts.identity != planned.facts.identity:
        return False
    pairs = zip(
        planned.sample[::_SAMPLE_STRIDE], volume.sample_digest(_SAMPLE_STRIDE), strict=False
    )
    return not any(old and new and old != new for old, new in pairs)
