"""Neuroglancer's shards: boxes of chunks that double along x, y and z in turn."""

import itertools
import math
from collections.abc import Iterator, Sequence

from blockpredict.geometry.blocks import Triple, round_up, triple

SHARD_BYTES = 64 << 20  # of the voxels in a shard of our choice
_MOST_SHARD_BYTES = 256 << 20  # stored volumes depend on it
_CHUNK_VOXELS = 1.5 * 64**3  # a viewer fetches whole chunks
_SHORTEST_ROUNDED_SIDE = 16


def shard_shapes(chunk: Sequence[int], shape: Sequence[int]) -> Iterator[Triple]:
    """Yield the shape of a shard of 1, 2, 4, ... chunks, until one covers the volume."""
    sides = list(chunk)
    yield triple(sides)
    while short := [axis for axis in (2, 1, 0) if sides[axis] < shape[axis]]:
        for axis in short:
            sides[axis] *= 2
            yield triple(sides)


def largest_shard(
    chunk: Triple, shape: Triple, voxel_bytes: float, box: Sequence[int], cuts: Sequence[int]
) -> Triple:
    """Return the largest shard that fits in `box`, and that no cut goes through.

    `cuts` has the distance between the cuts along each axis, or 0 if it has none.
    """

    def fits(shard: Triple) -> bool:
        filled = list(map(min, shard, shape))
        rows = zip(shard, filled, box, cuts, strict=True)
        return math.prod(filled) * voxel_bytes <= _MOST_SHARD_BYTES and all(
            length <= most and cut % side == 0 for side, length, most, cut in rows
        )

    return [chunk, *itertools.takewhile(fits, shard_shapes(chunk, shape))][-1]


def shard_of_blocks(
    chunk: Triple, shape: Triple, voxel_bytes: float, block: Triple, slab: Triple, is_given: bool
) -> tuple[Triple, Triple]:
    """Return a shard for given chunks, and the block. One of our choice moves to whole shards."""
    whole = map(round_up, block, chunk)
    cuts = [side if is_given and side < n else 0 for side, n in zip(whole, shape, strict=True)]
    shard = largest_shard(chunk, shape, voxel_bytes, list(map(round_up, slab, chunk)), cuts)
    nearest = (
        side if is_given or side >= n else min(n, max(1, round(side / each)) * each)
        for side, each, n in zip(block, shard, shape, strict=True)
    )
    return shard, triple(list(nearest))


def chunks_per_shard(
    shard: Sequence[int], shape: Sequence[int], stays: Sequence[bool] = (False,) * 3
) -> Triple:
    """Return into how many chunks to cut a shard. A side may be rounded up, unless it `stays`."""
    parts, axes = [1, 1, 1], [2, 1, 0]
    while axes and math.prod(shard) / math.prod(parts) > _CHUNK_VOXELS:
        axis, sides = axes.pop(0), [n / count for n, count in zip(shard, parts, strict=True)]
        if shard[axis] >= shape[axis]:  # an axis with no more chunks drops out of the turns
            is_cut = 2 * sides[axis] > max(sides) and sides[axis] >= 2
        else:
            may_grow = not stays[axis] and sides[axis] >= _SHORTEST_ROUNDED_SIDE
            is_cut = may_grow or shard[axis] % (2 * parts[axis]) == 0
        if is_cut:
            parts[axis] *= 2
            axes.append(axis)
    return triple(parts)
