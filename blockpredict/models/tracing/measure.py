"""Measures an axis's geometry with real passes, for a model with an operator that has no rule.

It tests directly what tiling needs: do two tiles, a step apart, agree where they overlap?
"""

import contextlib
import math
from collections.abc import Callable
from fractions import Fraction

import torch
from torch import Tensor

from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.models.tracing.axis_geometry import last_true, resized
from blockpredict.models.tracing.errors import PassError
from blockpredict.models.tracing.passes import Pass, Tracing
from blockpredict.models.tracing.search import LARGEST_SIZE

_STEPS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 27, 32, 36, 48, 64)
_SCALES = tuple(map(Fraction, ("1", "2", "1/2", "4", "1/4", "3", "1/3")))
_MAX_VOXELS = 2**22
# A long axis is cheap when the others are short, and shows long-range dependence.
_CHEAP_VOXELS, _CHEAP_LENGTH = 2**14, 512
_MIN_WIDTH = 6  # of the other axes: in a single row, a dependence can vanish by chance
Perturbation = Callable[[Tensor], None]


def _amplify(part: Tensor) -> None:
    """Amplify the voxels that only one of two tiles sees, so that a faint dependence shows."""
    part.sub_(0.5).mul_(400)


def _set_to_one(part: Tensor) -> None:
    part.fill_(1)


def measure_axis(tracing: Tracing, base: Pass, index: int, is_fixed: bool) -> AxisGeometry | None:
    """Measure one axis. Return None if no two tiles agree, which means that it is not local."""
    for other, size in enumerate(base.shape):
        if other != index and size < _MIN_WIDTH:
            wider = _first_accepted(tracing, base, other, _MIN_WIDTH)
            base = wider if wider and wider.output_shape != base.output_shape else base
    # A model may insist on values from 0 to 1. One that fails on those too can't be shown local.
    for perturb in (_amplify, _set_to_one):
        with contextlib.suppress(PassError):
            return _measure(tracing, base, index, is_fixed, perturb)
    return None


def _measure(
    tracing: Tracing, base: Pass, index: int, is_fixed: bool, perturb: Perturbation
) -> AxisGeometry | None:
    size, voxels = base.shape[index], math.prod(base.shape)
    if is_fixed or _first_accepted(tracing, base, index, size + 1) is None:
        return _measure_fixed(tracing, base, index, perturb)
    cheap = min(_CHEAP_LENGTH, _CHEAP_VOXELS * size // voxels)
    length = min(LARGEST_SIZE, max(size + 32, 4 * base.reach[index] + 32, cheap))
    longest = min(LARGEST_SIZE, max(4 * length, _MAX_VOXELS * size // voxels))
    while length <= longest and (long := _first_accepted(tracing, base, index, length)):
        if _reach_of_ends(tracing, long, index, perturb) <= long.output_shape[index] // 4:
            for step in _steps(long, index):
                if axis := _measure_growing(tracing, long, index, step, perturb):
                    return axis
            return None
        length *= 2
    return None


def _steps(traced: Pass, index: int) -> list[int]:
    known = traced.steps[index]
    return [known * factor for factor in _STEPS if factor == 1 or known * factor <= _STEPS[-1]]


def _first_accepted(tracing: Tracing, base: Pass, index: int, size: int) -> Pass | None:
    passes = (resized(tracing, base, index, n) for n in range(size, size + _STEPS[-1]))
    return next((attempt for attempt in passes if not attempt.error), None)


def _measure_growing(
    tracing: Tracing, long: Pass, index: int, step: int, perturb: Perturbation
) -> AxisGeometry | None:
    """Measure an axis that accepts many sizes. Return None if `step` is not its step."""

    def outputs(size: int) -> int:
        attempt = resized(tracing, long, index, size)
        return 0 if attempt.error else attempt.output_shape[index]

    first = long.shape[index]
    if not 0 < outputs(first) < outputs(first + step):
        return None
    shift = outputs(first + step) - outputs(first)
    scale = Fraction(shift, step)
    # Of the sizes that run, the one that loses least drops no remainder.
    size = min(
        (n for n in range(first, first + step) if outputs(n) and outputs(n + step)),
        key=lambda n: (n * scale - outputs(n), n % step),
    )
    axis = _compare_tiles(
        tracing, resized(tracing, long, index, size), index, step, scale, True, perturb
    )
    if axis is None or sum(axis.border) > outputs(size) // 2 + 2 * shift:
        return None
    size -= step * last_true(
        lambda k: outputs(size - k * step) == axis.output_size(size - k * step) > 0,
        0,
        (size - 1) // step,
    )
    return axis.model_copy(update={"min_size": size, "max_size": LARGEST_SIZE})


def _measure_fixed(
    tracing: Tracing, base: Pass, index: int, perturb: Perturbation
) -> AxisGeometry | None:
    """Measure an axis that accepts one size, by trying the usual steps and scales."""
    size, outputs = base.shape[index], base.output_shape[index]
    if outputs == 1 and index == tracing.ndim - 3:  # a few sections in, the middle one out
        return AxisGeometry(shrink=Fraction(size - 1), min_size=size, max_size=size)
    if _reach_of_ends(tracing, base, index, perturb) >= outputs:
        return None
    for step in _steps(base, index):
        for scale in _SCALES:
            shift = step * scale
            possible = shift.denominator == 1 and shift < outputs <= base.shape[index] * scale
            if possible and (
                axis := _compare_tiles(tracing, base, index, step, scale, False, perturb)
            ):
                return axis
    return None


def _compare_tiles(
    tracing: Tracing,
    tile: Pass,
    index: int,
    step: int,
    scale: Fraction,
    grows: bool,
    perturb: Perturbation,
) -> AxisGeometry | None:
    """Run two tiles a step apart, and derive the border from where they disagree."""
    size, outputs, shift = tile.shape[index], tile.output_shape[index], int(step * scale)
    inputs = tracing.noise([n + step * (i == index) for i, n in enumerate(tile.shape)])
    for tensor in inputs:
        perturb(tensor.narrow(2 + index, 0, step))
        perturb(tensor.narrow(2 + index, size, step))
    front, back = (
        _planes(tracing.compute([x.narrow(2 + index, start, size) for x in inputs]), index)
        for start in (0, step)
    )
    differs = _differ(front[shift:], back[:-shift])
    if grows:  # dilation leaves gaps in the border, and this tile has room to spare
        half = len(differs) // 2
        differs = torch.cat(
            [differs[:half].flip(0).cummax(0)[0].flip(0), differs[half:].cummax(0)[0]]
        )
    agreeing = (~differs).nonzero().flatten().tolist()
    if len(agreeing) < 2 or agreeing[-1] - agreeing[0] + 1 != len(agreeing):
        return None
    # An output that is the same everywhere agrees with anything.
    if not _differ(back[agreeing[:-1]], back[agreeing[1:]]).any():
        return None
    before, after = agreeing[0], outputs - shift - 1 - agreeing[-1]
    # A step more, for a dependence too faint to show, and no less than the known operators need.
    border = before and before + shift, after and after + shift
    if (traced := tile.axes[index]) and traced.stride == 1 / scale:
        border = max(border[0], traced.border[0]), max(border[1], traced.border[1])
    if grows and not _agrees_with_longer(tracing, inputs, index, size, max(1, outputs // 2)):
        return None
    return AxisGeometry(
        scale=scale,
        shrink=size - outputs / scale,
        border=border,
        step=step,
        min_size=size,
        max_size=size,
        size_step=step,
    )


def _agrees_with_longer(
    tracing: Tracing, longer: list[Tensor], index: int, size: int, trusted: int
) -> bool:
    """Whether a tile and a longer one agree on their first `trusted` output planes.

    This is tested on noise, and with the shorter tile blank, as some models skip blank tiles.
    """
    blank = [tensor.clone() for tensor in longer]
    for tensor in blank:
        tensor.narrow(2 + index, 0, size).zero_()
    for inputs in (longer, blank):
        shorter = [tensor.narrow(2 + index, 0, size) for tensor in inputs]
        first, second = (_planes(tracing.compute(x), index)[:trusted] for x in (inputs, shorter))
        if _differ(first.nan_to_num(), second.nan_to_num()).any():
            return False
    return True


def _reach_of_ends(tracing: Tracing, tile: Pass, index: int, perturb: Perturbation) -> int:
    """Return how many output voxels deep a change at either end of the input has an effect."""
    inputs = tracing.noise(tile.shape)
    plain, reach = _planes(tracing.compute(inputs), index), 0
    for end in (0, -1):
        changed = [tensor.clone() for tensor in inputs]
        for tensor in changed:
            perturb(tensor.select(2 + index, end))
        felt = _differ(plain, _planes(tracing.compute(changed), index))
        depths = (felt.flip(0) if end else felt).nonzero()
        reach = max(reach, int(depths.max()) + 1 if len(depths) else 0)
    return reach


def _planes(output: Tensor, index: int) -> Tensor:
    return output.movedim(1 + index, 0).flatten(1)


def _differ(first: Tensor, second: Tensor) -> Tensor:
    magnitude = torch.minimum(first.abs().amax(1), second.abs().amax(1))
    return ~((first - second).abs().amax(1) <= 1e-5 * magnitude + 1e-12)
