"""Finding a shape that the model accepts."""

import itertools
import math
from collections.abc import Iterator, Sequence

from blockpredict.models.tracing.errors import SizeError
from blockpredict.models.tracing.passes import Pass, Shape, Tracing

LARGEST_SIZE = 2048
# Counted in operators traced or thousands of voxels computed, not time, so that it is repeatable.
_SEARCH_BUDGET = 40_000
# An attempt that gets no further costs more, so a model that accepts no shape is refused quickly.
_NO_PROGRESS_PENALTY = 4


def find_shape(tracing: Tracing, start: Sequence[int]) -> Pass:
    """Return the first accepted pass from `start` upward, or else the one that got furthest.

    A size that suits the layers so far still does after a whole number of their steps. So after a
    failure the search moves by such steps, along the axes that caused it.
    """
    best, effort = tracing.trace(start), 0.0
    while best.error:
        for shape in _next_shapes(best):
            if max(shape) > LARGEST_SIZE:
                continue
            effort += math.prod(shape) / 1000 if tracing.needs_values else 0
            if effort > _SEARCH_BUDGET:
                return best
            attempt = tracing.trace(shape)
            effort += attempt.operators + 1
            guided = isinstance(best.error, SizeError)
            if guided or not attempt.error or attempt.operators > best.operators:
                best = attempt
                break
            effort += _NO_PROGRESS_PENALTY * (attempt.operators + 2)
        else:
            break
    return best


def _next_shapes(failed: Pass) -> Iterator[Shape]:
    ndim = len(failed.shape)
    if isinstance(failed.error, SizeError):
        moves: Iterator[Sequence[int]] = iter([[i in failed.error.axes for i in range(ndim)]])
    else:
        moves = _unguided_moves(ndim)
    for move in moves:
        yield tuple(n + k * s for n, k, s in zip(failed.shape, move, failed.steps, strict=True))


def _unguided_moves(ndim: int) -> Iterator[Sequence[int]]:
    """Yield steps to try after an error that names no axis: near ones, then squares and cubes."""
    yield from sorted(itertools.product(range(4), repeat=ndim), key=sum)[1:]
    for far in range(4, 640):
        yield [far] * ndim
        yield [far] + [0] * (ndim - 1)
        yield [0] + [far] * (ndim - 1)
    for far in range(1, 640):
        for depth in range(1, min(far, 130)) if ndim == 3 else range(1, far):
            yield [depth] + [far] * (ndim - 1)
