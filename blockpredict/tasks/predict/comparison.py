"""Comparing a stored block with a new prediction, to the rounding of precision and dtype."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.engine.agreement import allowed_strays, strict_scale, tolerance
from blockpredict.geometry.blocks import slices_of
from blockpredict.machine.devices import device_here
from blockpredict.outputs.reading import open_to_read
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plain_predictions import Predict, plain_predictions
from blockpredict.tasks.predict.plan import PredictOutput, PredictPlan
from blockpredict.tasks.predict.sources import PredictSources
from blockpredict.tasks.sampling import centre_of_block, region_around
from blockpredict.volumes.mask import Mask

_MOST_VALUES = 1 << 26  # recomputed at once
# A block with over so many times a sample of so many windows on a side can take hours.
_MOST_SAMPLES, _SAMPLE_WINDOWS, _LEAST_SIDE = 8, 3, 64


def compare_with_model(
    plan: PredictPlan, sources: PredictSources, blocks: Sequence[int], devices: Collection[str]
) -> Iterator[str | None]:
    """Yield how each block is wrong, if it is. `devices` have computed the stored ones."""
    used = {device_here(sources.config.workers), *devices}
    relative = max(tolerance(plan.config.model.precision, device) for device in used)
    for time, indices in itertools.groupby(blocks, plan.blocks().time):
        arrays = [open_to_read(plan, output, 0, time) for output in plan.outputs]
        with plain_predictions(plan, sources, time) as predict:
            comparison = Comparison(plan, predict, sources.mask_on(plan), relative)
            for index in indices:
                differences = (
                    comparison.difference(roi, [array.read(roi) for array in arrays])
                    for roi in _parts_to_compare(plan, comparison.mask, plan.blocks().roi(index))
                )
                yield next(filter(None, differences), None)


def _parts_to_compare(plan: PredictPlan, mask: Mask | None, block: Roi) -> list[Roi]:
    """Return a block's slabs, or only its middle if it has very many blended windows."""
    if plan.config.model.overlap is not None:
        axes = inference_of(plan).planes.block_axes
        shape = [max(_LEAST_SIDE, _SAMPLE_WINDOWS * axis.min_size) for axis in axes]
        if block.size > _MOST_SAMPLES * math.prod(map(min, shape, block.shape)):
            return [region_around(plan, centre_of_block(plan, mask, block), shape).intersect(block)]
    return plan.slabs(block)


@dataclass(frozen=True)
class Comparison:
    """Predicts stored blocks again and compares them, by the strict tolerance policy."""

    plan: PredictPlan
    predict: Predict
    mask: Mask | None
    relative: float  # see `agreement.tolerance`

    def difference(self, roi: Roi, stored: Sequence[NDArray[Any]]) -> str | None:
        """Describe how the stored arrays are wrong, or return None if they are right."""
        outputs = self.plan.outputs
        most_voxels = _MOST_VALUES // sum(len(output.channels) for output in outputs)
        wrong, worst = [0] * len(outputs), [0.0] * len(outputs)
        for part in _unequal_parts(roi, max(1, min(most_voxels, roi.size - 1))):
            inside = self.mask.read(part + self.plan.corner) if self.mask else np.True_
            for index, expected in enumerate(self.predict(part)):
                found = stored[index][:, *slices_of(part, roi)]
                errors = _errors(found, expected, outputs[index]) * inside
                beyond = (errors > self._allowed(expected, outputs[index])) | (found != 0) & ~inside
                wrong[index] += int(beyond.any(0).sum())
                worst[index] = max(worst[index], float(errors.max()))
        for output, count, error in zip(outputs, wrong, worst, strict=True):
            if count > allowed_strays(roi.size, self.relative, strict=True):
                how = "has another class" if output.argmax else f"is off by up to {error:.3g}"
                return f"{output.path} {how} in {count:,} of {roi.size:,} voxels"
        return None

    def _allowed(self, expected: NDArray[Any], output: PredictOutput) -> float:
        """Return the error allowed in a value: the model's rounding plus that of the dtype."""
        low, high = float(expected.min()), float(expected.max())
        scale = strict_scale(
            low,
            high,
            self.relative,
            activated=output.activation != "none" and not output.denormalize,
        )
        if output.argmax:
            return 2 * self.relative * scale
        if output.range:
            level = abs(output.range[1] - output.range[0]) / np.iinfo(output.dtype).max
            return self.relative * scale + 0.51 * level
        return (self.relative + float(np.finfo(output.dtype).eps)) * scale + 1e-7


def _errors(stored: NDArray[Any], expected: NDArray[Any], output: PredictOutput) -> NDArray[Any]:
    """Return the error of each stored value, in the model's units.

    For argmax it is the margin by which the stored class loses, since two classes may tie.
    """
    if output.argmax:
        chosen = np.take_along_axis(expected, stored.astype(int).clip(0, len(expected) - 1), 0)
        return np.asarray(expected.max(0) - chosen)
    values = stored.astype(np.float32)
    if output.range:
        zero, full = output.range
        values = zero + values * ((full - zero) / np.iinfo(output.dtype).max)
        expected = expected.clip(min(zero, full), max(zero, full))
    return np.asarray(np.abs(values - expected))


def _unequal_parts(roi: Roi, most_voxels: int) -> Iterator[Roi]:
    """Split a region where no worker would, so that an exact model runs on different tiles."""
    if roi.size <= most_voxels:
        yield roi
        return
    axis = int(np.argmax(roi.shape))
    shift = Coordinate(max(1, n * 2 // 5) if i == axis else 0 for i, n in enumerate(roi.shape))
    front = Roi(roi.offset, [cut or n for cut, n in zip(shift, roi.shape, strict=True)])
    for part in (front, (roi + shift).intersect(roi)):
        yield from _unequal_parts(part, most_voxels)
