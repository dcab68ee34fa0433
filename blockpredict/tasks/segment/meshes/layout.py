"""The cells and the shards of a volume's meshes. They depend on its shape and voxel size alone."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from blockpredict.geometry.blocks import Triple, ceil_div, triple
from blockpredict.plans import Floats

CELL_BITS = 19  # a cell has 2 ** 19 voxels
_LONGEST_SIDE = 256  # so that the coarsest level still tells half voxels apart
QUANTIZATION_BITS = 16
MINISHARD_BITS = 6
MOST_LISTED = 10_000  # in the segment properties, which neuroglancer loads whole
# Shards are small, to be shared among workers, until there are many: each reads from every block.
SMALL_SHARD_VOXELS, _MOST_SMALL_SHARDS, _LARGE_SHARD_VOXELS = 2**24, 256, 2**30


@dataclass(frozen=True)
class Layout:
    """Shapes are z, y, x. A cell's first voxel is the last one of the cell before."""

    cell: Triple
    voxel_size: Floats  # in units of its shortest side
    shard_bits: int

    @classmethod
    def of(cls, shape: Triple, voxel_size: Floats) -> Self:
        cell, voxels = [1, 1, 1], math.prod(shape)
        z, y, x = (round(side / min(voxel_size), 9) for side in voxel_size)
        for _ in range(CELL_BITS):  # towards a cube
            short = (axis for axis in (2, 1, 0) if cell[axis] < _LONGEST_SIDE)
            cell[min(short, key=lambda axis: cell[axis] * (z, y, x)[axis])] *= 2
        small = min(ceil_div(voxels, SMALL_SHARD_VOXELS), _MOST_SMALL_SHARDS)
        shards = max(small, ceil_div(voxels, _LARGE_SHARD_VOXELS))
        return cls(triple(cell), (z, y, x), (shards - 1).bit_length())

    @property
    def shards(self) -> int:
        return 1 << self.shard_bits

    def shard_name(self, shard: int) -> str:
        return f"{shard:0{ceil_div(self.shard_bits, 4)}x}"


def largest(sizes: Iterable[list[int]]) -> list[list[int]]:
    """Return the largest of [label, voxels], in order."""
    return heapq.nsmallest(MOST_LISTED, sizes, key=lambda size: (-size[1], size[0]))
