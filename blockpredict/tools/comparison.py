"""Whether a stored block is what the model gives, to the rounding of precision and dtype."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.plans.geometry import slices_of
from blockpredict.plans.plan import OutputPlan, Plan
from blockpredict.tools.sampling import Predict
from blockpredict.volumes.mask import Mask

_MOST_VALUES = 1 << 26  # recomputed at once
# A threshold or a steep sigmoid turns rounding into a few large differences.
_MOST_STRAY_SHARE = 0.002


@dataclass(frozen=True)
class Comparison:
    plan: Plan
    predict: Predict
    mask: Mask | None
    relative: float  # the precision's rounding, as a share of the largest value

    def difference(self, roi: Roi, stored: Sequence[NDArray[Any]]) -> str | None:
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
            if count > min(self.relative, _MOST_STRAY_SHARE) * roi.size:
                how = "has another class" if output.argmax else f"is off by up to {error:.3g}"
                return f"{output.path} {how} in {count:,} of {roi.size:,} voxels"
        return None

    def _allowed(self, expected: NDArray[Any], output: OutputPlan) -> float:
        largest = float(np.abs(expected).max())
        # Small probabilities come from large logits, and so do their errors.
        if output.activation != "none" or (expected.min() >= 0 and self.relative >= 0.01):
            largest = max(largest, 1)
        if output.argmax:
            return 2 * self.relative * largest
        if output.range:
            level = abs(output.range[1] - output.range[0]) / np.iinfo(output.dtype).max
            return self.relative * largest + 0.51 * level
        return (self.relative + float(np.finfo(output.dtype).eps)) * largest + 1e-7


def _errors(stored: NDArray[Any], expected: NDArray[Any], output: OutputPlan) -> NDArray[Any]:
    """In the model's values. For argmax, by how much the stored class loses: it may be a tie."""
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
    """Cut where no worker would, so that an exact model's tiles lie otherwise."""
    if roi.size <= most_voxels:
        yield roi
        return
    axis = int(np.argmax(roi.shape))
    shift = Coordinate(max(1, n * 2 // 5) if i == axis else 0 for i, n in enumerate(roi.shape))
    front = Roi(roi.offset, [cut or n for cut, n in zip(shift, roi.shape, strict=True)])
    for part in (front, (roi + shift).intersect(roi)):
        yield from _unequal_parts(part, most_voxels)
