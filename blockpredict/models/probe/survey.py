"""The geometry of each axis, from traced passes at several sizes."""

from collections.abc import Callable
from fractions import Fraction

from blockpredict.geometry import AxisGeometry, round_up
from blockpredict.models.probe.passes import Pass, Prober
from blockpredict.models.probe.search import LARGEST_SIZE

_LONGEST_SIZE_STEP = 64


def resized(prober: Prober, base: Pass, index: int, size: int) -> Pass:
    return prober.trace([size if i == index else n for i, n in enumerate(base.shape)])


def find_size_steps(prober: Prober, found: Pass) -> tuple[Pass, list[int | None]]:
    """A roomy pass, and the distance between accepted sizes: None where there is only one.

    In the least shape, feature maps are one voxel long, which hides how they were made.
    """
    size_steps: list[int | None] = []
    for index, step in enumerate(found.steps):
        size = found.shape[index]
        # A model that pads itself up to its step runs at any size, but has a grid of its own.
        aligned = resized(prober, found, index, round_up(size, step))
        if not aligned.error and found.output_shape[index] == size:
            found, size = aligned, aligned.shape[index]
        size_steps.append(None)
        for distance in range(step, max(2 * step, _LONGEST_SIZE_STEP) + 1, step):
            if not any(resized(prober, found, index, size + k * distance).error for k in (1, 2, 3)):
                size_steps[-1] = distance
                found = resized(prober, found, index, size + 2 * distance)
                break
    return found, size_steps


def axis_of(traced: Pass, index: int) -> AxisGeometry | None:
    """As one pass shows it: accepting that size alone."""
    axis, size, step = traced.axes[index], traced.shape[index], traced.steps[index]
    if axis is None:
        return None
    return AxisGeometry(
        scale=1 / axis.jump,
        shrink=Fraction(size) - traced.output_shape[index] * axis.jump,
        halo=axis.halo,
        step=step,
        min_size=size,
        max_size=size,
        size_step=step,
    )


def with_sizes(prober: Prober, roomy: Pass, index: int, size_step: int) -> AxisGeometry | None:
    """With the sizes at which the model behaves alike. None if the next one already differs."""
    axis, size = axis_of(roomy, index), roomy.shape[index]
    assert axis

    def alike(distance: int) -> bool:
        other = resized(prober, roomy, index, size + distance * size_step)
        if other.error or other.offsets != roomy.offsets:
            return False
        if distance > 0 and (other.not_local or other.unknown or other.axes != roomy.axes):
            return False
        return other.output_shape[index] == axis.output_size(other.shape[index])

    if not alike(1):
        return None
    high = _last(alike, 1, max(1, (LARGEST_SIZE - size) // size_step + 1))
    low = -_last(lambda distance: alike(-distance), 0, (size - 1) // size_step)
    sizes = {"min_size": size + low * size_step, "max_size": size + high * size_step}
    return axis.model_copy(update={**sizes, "size_step": size_step})


def _last(holds: Callable[[int], bool], known: int, limit: int) -> int:
    if holds(limit):
        return limit
    while limit - known > 1:
        middle = (known + limit) // 2
        known, limit = (middle, limit) if holds(middle) else (known, middle)
    return known
