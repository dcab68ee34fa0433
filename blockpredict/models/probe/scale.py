"""The scale of an axis that the trace has lost, from the output's size at several input sizes."""

import itertools
from collections.abc import Iterator
from fractions import Fraction

from blockpredict.errors import ModelError
from blockpredict.models.probe.passes import Pass, Prober
from blockpredict.models.probe.survey import resized

# Input voxels over which a scale must hold, in traced passes and in real ones.
_FAR, _FAR_IF_REAL = 2048, 256


def find_scale(prober: Prober, tile: Pass, index: int) -> Fraction | None:
    """Output voxels per input voxel. None if no ratio fits."""
    size, outputs = tile.shape[index], tile.output_shape[index]
    for distance, growth, slack in _candidates(prober, tile, index):
        # Over a few steps, 0.575 looks like 4/7.
        steps = max(1, (_FAR_IF_REAL if prober.needs_values else _FAR) // distance)
        far = resized(prober, tile, index, size + steps * distance)
        if far.error and slack:
            continue
        if far.error or abs(far.output_shape[index] - outputs - steps * growth) <= slack:
            scale = Fraction(growth, distance)
            _refuse_rounded_size(prober, tile, index, scale)
            return scale
    return None


def _candidates(prober: Prober, tile: Pass, index: int) -> Iterator[tuple[int, int, int]]:
    """A step of the input's size, the output's, and the voxels by which a size may be off."""
    stated = Fraction(tile.factors[index]).limit_denominator(1000)
    if _is_odd(stated):
        yield stated.denominator, stated.numerator, 1  # in floats, 120 * 0.575 is below 69
    for distance in range(1, 65):
        sizes = [resized(prober, tile, index, tile.shape[index] + k * distance) for k in (1, 2, 3)]
        if not any(larger.error for larger in sizes):
            pairs = itertools.pairwise([tile, *sizes])
            growth = {b.output_shape[index] - a.output_shape[index] for a, b in pairs}
            if len(growth) == 1 and min(growth) > 0:
                yield distance, min(growth), 0


def _is_odd(scale: Fraction) -> bool:
    return 1 not in (scale.numerator, scale.denominator)


def _refuse_rounded_size(prober: Prober, tile: Pass, index: int, scale: Fraction) -> None:
    """A resized tile whose size was rounded down would be taken for a cropped one, and moved."""
    if not _is_odd(scale):
        return
    size = tile.shape[index]
    passes = (resized(prober, tile, index, size + n) for n in range(2 * scale.denominator))
    best = min(
        (attempt for attempt in passes if not attempt.error),
        key=lambda attempt: attempt.shape[index] * scale - attempt.output_shape[index],
    )
    if best.shape != tile.shape:
        raise ModelError(
            f"The model resizes {'zyx'[index - prober.ndim]} by {float(scale):g}, which turns a "
            f"tile of {size} into a fraction of voxels, so its output would be misplaced. "
            f"Use {best.shape[index]} for that axis in model.input_shape."
        )
