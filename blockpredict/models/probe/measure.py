"""The geometry of an axis from real passes, for a model with an operator that has no rule.

It asks directly what tiling needs: do two tiles, a step apart, agree where they overlap?
"""

import math
from fractions import Fraction

import torch
from torch import Tensor

from blockpredict.geometry import AxisGeometry
from blockpredict.models.probe.passes import Pass, Prober
from blockpredict.models.probe.search import LARGEST_SIZE
from blockpredict.models.probe.survey import resized

_STEPS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 27, 32, 36, 48, 64)
_SCALES = tuple(map(Fraction, ("1", "2", "1/2", "4", "1/4", "3", "1/3")))
_MOST_VOXELS = 2**22
# What only one of two tiles sees is made this much larger, so that a faint dependence shows.
_LOUD = 100.0


def measure_axis(prober: Prober, base: Pass, index: int) -> AxisGeometry | None:
    """None if no two tiles agree, so that the model is not local."""
    size = base.shape[index]
    if _first_accepted(prober, base, index, size + 1) is None:
        return _measure_fixed(prober, base, index)
    length = size + 32
    longest = min(1024, max(4 * length, _MOST_VOXELS * size // math.prod(base.shape)))
    while length <= longest and (long := _first_accepted(prober, base, index, length)):
        if _reach_of_ends(prober, long, index) <= long.output_shape[index] // 4:
            for step in _STEPS:
                if axis := _measure_growing(prober, long, index, step):
                    return axis
            return None
        length *= 2
    return None


def _first_accepted(prober: Prober, base: Pass, index: int, size: int) -> Pass | None:
    passes = (resized(prober, base, index, n) for n in range(size, size + _STEPS[-1]))
    return next((attempt for attempt in passes if not attempt.error), None)


def _measure_growing(prober: Prober, long: Pass, index: int, step: int) -> AxisGeometry | None:
    def outputs(size: int) -> int:
        attempt = resized(prober, long, index, size)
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
    axis = _compare_tiles(prober, resized(prober, long, index, size), index, step, scale, True)
    if axis is None or sum(axis.halo) > outputs(size) // 2 + 2 * shift:
        return None
    while size > step and outputs(size - step) == axis.output_size(size - step) > 0:
        size -= step
    return axis.model_copy(update={"min_size": size, "max_size": LARGEST_SIZE})


def _measure_fixed(prober: Prober, base: Pass, index: int) -> AxisGeometry | None:
    outputs = base.output_shape[index]
    if _reach_of_ends(prober, base, index) >= outputs:
        return None
    for step in _STEPS:
        for scale in _SCALES:
            shift = step * scale
            possible = shift.denominator == 1 and shift < outputs <= base.shape[index] * scale
            if possible and (axis := _compare_tiles(prober, base, index, step, scale, False)):
                return axis
    return None


def _compare_tiles(
    prober: Prober, tile: Pass, index: int, step: int, scale: Fraction, grows: bool
) -> AxisGeometry | None:
    size, outputs, shift = tile.shape[index], tile.output_shape[index], int(step * scale)
    inputs = prober.noise([n + step * (i == index) for i, n in enumerate(tile.shape)])
    for tensor in inputs:
        tensor.narrow(2 + index, 0, step).sub_(0.5).mul_(_LOUD)
        tensor.narrow(2 + index, size, step).sub_(0.5).mul_(_LOUD)
    front, back = (
        _planes(prober.compute([x.narrow(2 + index, start, size) for x in inputs]), index)
        for start in (0, step)
    )
    agreeing = (~_differ(front[shift:], back[:-shift])).nonzero().flatten().tolist()
    if len(agreeing) < 2 or agreeing[-1] - agreeing[0] + 1 != len(agreeing):
        return None
    # An output that is the same everywhere agrees with anything.
    if not _differ(back[agreeing[:-1]], back[agreeing[1:]]).any():
        return None
    before, after = agreeing[0], outputs - shift - 1 - agreeing[-1]
    if grows:
        whole = _planes(prober.compute(inputs), index)
        if _differ(whole[: outputs - after], front[: outputs - after]).any():
            return None
    return AxisGeometry(
        scale=scale,
        shrink=size - outputs / scale,
        # A step more, for a dependence too faint to show.
        halo=(before and before + shift, after and after + shift),
        step=step,
        min_size=size,
        max_size=size,
        size_step=step,
    )


def _reach_of_ends(prober: Prober, tile: Pass, index: int) -> int:
    """How far into the output a change at either end of the input is felt."""
    inputs = prober.noise(tile.shape)
    plain, reach = _planes(prober.compute(inputs), index), 0
    for end in (0, -1):
        changed = [tensor.clone() for tensor in inputs]
        for tensor in changed:
            tensor.select(2 + index, end).sub_(0.25).mul_(_LOUD)
        felt = _differ(plain, _planes(prober.compute(changed), index))
        depths = (felt.flip(0) if end else felt).nonzero()
        reach = max(reach, int(depths.max()) + 1 if len(depths) else 0)
    return reach


def _planes(output: Tensor, index: int) -> Tensor:
    return output.movedim(1 + index, 0).flatten(1)


def _differ(first: Tensor, second: Tensor) -> Tensor:
    magnitude = torch.minimum(first.abs().amax(1), second.abs().amax(1))
    return ~((first - second).abs().amax(1) <= 1e-5 * magnitude + 1e-12)
