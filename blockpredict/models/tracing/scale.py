"""Finds the scale of an axis that the trace lost, from the output's size at several input sizes."""

import itertools
from collections.abc import Iterator
from fractions import Fraction

from blockpredict.errors import ModelError
from blockpredict.models.tracing.axis_geometry import resized
from blockpredict.models.tracing.passes import Pass, Tracing

# Input voxels over which a scale must hold, in traced passes and in real ones.
_CHECK_DISTANCE, _REAL_CHECK_DISTANCE = 2048, 256


def find_scale(tracing: Tracing, tile: Pass, index: int) -> Fraction | None:
    """Return the output voxels per input voxel, or None if no ratio fits."""
    size, outputs = tile.shape[index], tile.output_shape[index]
    for distance, growth, slack in _candidates(tracing, tile, index):
        # Over a few steps, 0.575 looks like 4/7.
        steps = max(
            1, (_REAL_CHECK_DISTANCE if tracing.needs_values else _CHECK_DISTANCE) // distance
        )
        far = resized(tracing, tile, index, size + steps * distance)
        if far.error and slack:
            continue
        if far.error or abs(far.output_shape[index] - outputs - steps * growth) <= slack:
            scale = Fraction(growth, distance)
            _refuse_rounded_size(tracing, tile, index, scale)
            return scale
    return None


def _candidates(tracing: Tracing, tile: Pass, index: int) -> Iterator[tuple[int, int, int]]:
    """Yield possible scales as (input step, output step, voxels by which a size may be off)."""
    stated = Fraction(tile.factors[index]).limit_denominator(1000)
    if _is_uneven(stated):
        yield stated.denominator, stated.numerator, 1  # in floats, 120 * 0.575 is below 69
    for distance in range(1, 65):
        sizes = [resized(tracing, tile, index, tile.shape[index] + k * distance) for k in (1, 2, 3)]
        if not any(larger.error for larger in sizes):
            pairs = itertools.pairwise([tile, *sizes])
            growth = {b.output_shape[index] - a.output_shape[index] for a, b in pairs}
            if len(growth) == 1 and min(growth) > 0:
                yield distance, min(growth), 0


def _is_uneven(scale: Fraction) -> bool:
    """Whether the scale is neither a whole number nor one over a whole number."""
    return 1 not in (scale.numerator, scale.denominator)


def _refuse_rounded_size(tracing: Tracing, tile: Pass, index: int, scale: Fraction) -> None:
    """Raise if resizing this tile rounds its size down.

    The rounding would be taken for a crop, and the output would be misplaced.
    """
    if not _is_uneven(scale):
        return
    size = tile.shape[index]
    passes = (resized(tracing, tile, index, size + n) for n in range(2 * scale.denominator))
    best = min(
        (attempt for attempt in passes if not attempt.error),
        key=lambda attempt: attempt.shape[index] * scale - attempt.output_shape[index],
    )
    if best.shape != tile.shape:
        raise ModelError(
            f"The model resizes {'zyx'[index - tracing.ndim]} by {float(scale):g}, which turns a "
            f"tile of {size} into a fraction of voxels, so its output would be misplaced. "
            f"Use {best.shape[index]} for that axis in model.input_shape."
        )
