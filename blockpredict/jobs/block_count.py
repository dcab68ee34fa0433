"""Refusing a grid of blocks or chunks that is too fine to keep track of."""

import math

from blockpredict.config import key_of
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Triple, ceil_div
from blockpredict.plans import Plan

_MOST_BLOCKS = 10**8
_MOST_CHUNKS = 10**10
# A tiny one costs far more to hand out or to store than to compute.
_TINY_VOXELS, _MOST_TINY = 8**3, 10**6


def check_block_count(plan: Plan) -> None:
    """Raise if there are too many blocks or chunks. It needs no memory for any of them."""
    _check(plan, "blocks", "blocks.shape", plan.block_shape, _MOST_BLOCKS)
    for index, output in enumerate(plan.outputs):
        key = f"{key_of('output', index, len(plan.outputs))}.chunks"
        _check(plan, "chunks", key, output.chunks, _MOST_CHUNKS)


def _check(plan: Plan, parts: str, key: str, shape: Triple, most: int) -> None:
    count = math.prod(map(ceil_div, plan.shape, shape)) * plan.time_count
    is_tiny = math.prod(shape) < _TINY_VOXELS
    most = _MOST_TINY if is_tiny else most
    if count > most:
        raise ConfigError(
            f"{parts.capitalize()} of {list(shape[-plan.ndim :])} make {count:,} {parts}; the "
            f"limit is {most:,}{' for such small ones' * is_tiny}. Raise {key}, or do a part "
            "with roi."
        )
