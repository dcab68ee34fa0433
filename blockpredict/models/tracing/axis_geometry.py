"""Finds the geometry of each axis from traced passes at several sizes."""

from collections.abc import Callable
from fractions import Fraction

from blockpredict.geometry.blocks import round_up
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.models.tracing.passes import Pass, Tracing
from blockpredict.models.tracing.search import LARGEST_SIZE

_LONGEST_SIZE_STEP = 64


def resized(tracing: Tracing, base: Pass, index: int, size: int) -> Pass:
    """Trace a pass like `base`, with another size along one axis."""
    return tracing.trace([size if i == index else n for i, n in enumerate(base.shape)])


def find_size_steps(tracing: Tracing, found: Pass) -> tuple[Pass, list[int | None]]:
    """Return a larger pass, and for each axis the distance between accepted sizes.

    The distance is None if only one size is accepted. A larger pass is needed because at the
    smallest shape feature maps are one voxel long, which hides how they were made.
    """
    size_steps: list[int | None] = []
    for index in range(len(found.shape)):
        found, size_step = _size_step(tracing, found, index)
        size_steps.append(size_step)
    return found, size_steps


def _size_step(tracing: Tracing, found: Pass, index: int) -> tuple[Pass, int | None]:
    """Return a larger pass and the size step of one axis.

    That is the smallest step that keeps the model's constants, or else the smallest at which it
    runs.
    """
    size, step = found.shape[index], found.steps[index]
    fallback: tuple[Pass, int | None] = found, None
    for distance in range(step, max(2 * step, _LONGEST_SIZE_STEP) + 1, step):
        base = found
        # A model that pads itself up to some multiple runs at any size, but has a grid of its own.
        if found.output_shape[index] == size:
            aligned = resized(tracing, found, index, round_up(size, distance))
            base = found if aligned.error else aligned
        larger = [base]
        while len(larger) < 4:
            attempt = resized(tracing, base, index, larger[-1].shape[index] + distance)
            if attempt.error or attempt.output_shape[index] <= larger[-1].output_shape[index]:
                break
            larger.append(attempt)
        else:
            large = larger[2]
            if large.not_local or large.constants == larger[3].constants == larger[1].constants:
                return large, distance
            fallback = fallback if fallback[1] else (large, distance)
    return fallback


def other_shape(tracing: Tracing, found: Pass, fixed: list[int]) -> Pass | None:
    """Look for an accepted shape that is larger along axes that seemed fixed.

    The passes are lenient, so layers may drop remainders.
    """
    for grown in (fixed, *([index] for index in fixed)):
        for count in (3, 4, 8, 16):
            sizes = enumerate(zip(found.shape, found.steps, strict=True))
            attempt = tracing.trace([n + count * s * (i in grown) for i, (n, s) in sizes], True)
            if not attempt.error and attempt.output_shape != found.output_shape:
                return attempt
    return None


def is_frozen(tracing: Tracing, found: Pass, index: int) -> bool:
    """Whether the model runs on a larger input but returns the same output size."""
    size = found.shape[index]
    larger = resized(tracing, found, index, size + round_up(size, found.steps[index]))
    return not larger.error and larger.output_shape[index] == found.output_shape[index]


def centred(tracing: Tracing, found: Pass, index: int) -> Pass | None:
    """Return the pass at the size that a frozen crop was made for, where the crop is centred."""
    while not found.error and index in found.margins and found.shape[index] < LARGEST_SIZE:
        before, after = found.margins[index]
        if after >= before:
            return found
        found = resized(tracing, found, index, found.shape[index] + found.steps[index])
    return None


def changing_layer(tracing: Tracing, large: Pass, index: int, size_step: int) -> str:
    """Name the first layer whose constants change with the input's size."""
    larger = resized(tracing, large, index, large.shape[index] + size_step)
    pairs = zip(large.constants, larger.constants, strict=False)
    return next((own[0] for own, other in pairs if own != other), "it")


def axis_of(traced: Pass, index: int) -> AxisGeometry | None:
    """Return an axis's geometry from a single pass, with that pass's size as the only one."""
    axis, size, step = traced.axes[index], traced.shape[index], traced.steps[index]
    if axis is None:
        return None
    return AxisGeometry(
        scale=1 / axis.stride,
        shrink=Fraction(size) - traced.output_shape[index] * axis.stride,
        border=axis.border,
        step=step,
        min_size=size,
        max_size=size,
        size_step=step,
    )


def with_sizes(tracing: Tracing, large: Pass, index: int, size_step: int) -> AxisGeometry | None:
    """Return an axis's geometry, with the range of sizes at which the model behaves the same.

    Return None if the next larger size already differs.
    """
    axis, size = axis_of(large, index), large.shape[index]
    assert axis

    def alike(distance: int) -> bool:
        other = resized(tracing, large, index, size + distance * size_step)
        if other.error or other.constants != large.constants:
            return False
        if distance > 0 and (other.not_local or other.unknown or other.axes != large.axes):
            return False
        return other.output_shape[index] == axis.output_size(other.shape[index])

    if not alike(1):
        return None
    high = last_true(alike, 1, max(1, (LARGEST_SIZE - size) // size_step + 1))
    low = -last_true(lambda distance: alike(-distance), 0, (size - 1) // size_step)
    sizes = {"min_size": size + low * size_step, "max_size": size + high * size_step}
    return axis.model_copy(update={**sizes, "size_step": size_step})


def last_true(holds: Callable[[int], bool], known: int, limit: int) -> int:
    """Bisect for the largest number up to `limit` for which `holds` is true, as for `known`."""
    if holds(limit):
        return limit
    while limit - known > 1:
        middle = (known + limit) // 2
        known, limit = (middle, limit) if holds(middle) else (known, middle)
    return known
