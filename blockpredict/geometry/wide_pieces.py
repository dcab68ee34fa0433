"""How often blocks decode an input whose pieces are very wide, such as whole sections or strips."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blockpredict.geometry.blocks import Triple, ceil_div
from blockpredict.geometry.receptive_field import AxisGeometry
from blockpredict.geometry.volume_info import VolumeInfo

# Narrower pieces are left to each format's own small cache.
_WIDE_SIDE = 1024
MOST_CACHE_BYTES = 2e9  # for each input of a worker
_CACHE_SLACK = 1.5  # a worker reads several blocks at once


@dataclass(frozen=True)
class WidePieces:
    """The pieces of one input, as the blocks of an output of `shape` meet them.

    A piece is what must be decoded whole: a chunk, a strip or a PNG. Blocks go out in C order, so
    those that share a section follow each other, and a worker's cache can serve them all.
    """

    info: VolumeInfo
    axes: Sequence[AxisGeometry]
    shape: Triple

    @property
    def wide_axes(self) -> list[int]:
        stored = self.info.as_read.chunk_shape
        return [axis for axis, side in enumerate(stored) if side >= _WIDE_SIDE]

    @property
    def voxel_bytes(self) -> float:
        """The bytes that are decoded for each voxel that the model is fed."""
        stored = self.info.as_read
        voxels = math.prod(stored.shape) / math.prod(self.info.shape)
        return voxels * stored.channels * np.dtype(stored.dtype).itemsize

    def sharers(self, block: Sequence[int]) -> list[float]:
        """Return how many blocks share a piece, along each axis."""
        counts = [1.0] * 3
        for i in self.wide_axes:
            side = float(self.info.chunk_shape[i] * self.axes[i].scale)
            counts[i] = min(ceil_div(self.shape[i], block[i]), 1 + (side - 1) / block[i])
        return counts

    def cache_bytes(self, block: Sequence[int]) -> int:
        """Return the size of a cache that keeps each piece until its last block has read it.

        It is 0 if no piece is shared, or if the cache would be too large: in a smaller one, every
        piece would be dropped before its next use.
        """
        shared = [axis for axis, count in enumerate(self.sharers(block)) if count > 1]
        if not (shared or (self.wide_axes and any(sum(axis.context) for axis in self.axes))):
            return 0
        voxels = 1
        for i, (axis, side) in enumerate(zip(self.axes, self.info.chunk_shape, strict=True)):
            # Between two neighbours along an axis come all the blocks along the later axes.
            outputs = self.shape[i] if i > min(shared, default=2) else block[i]
            length = math.ceil(outputs / axis.scale) + sum(axis.context) + axis.step - 1
            voxels *= min(self.info.shape[i], (ceil_div(length - 1, side) + 1) * side)
        size = int(_CACHE_SLACK * voxels * self.voxel_bytes)
        return size if size <= MOST_CACHE_BYTES else 0

    def decodes(self, block: Sequence[int], workers: int) -> float:
        """Return how often a piece is decoded for the blocks that lie in it, context aside."""
        sharers = math.prod(self.sharers(block))
        return min(sharers, workers) if self.cache_bytes(block) else sharers

    def repeated_bytes(self, block: Sequence[int], workers: int) -> float:
        """Return a block's share of the bytes that are decoded more than once."""
        lengths = (
            n / axis.scale + (0 if i in self.wide_axes else sum(axis.context))
            for i, (n, axis) in enumerate(zip(block, self.axes, strict=True))
        )
        return (self.decodes(block, workers) - 1) * float(math.prod(lengths)) * self.voxel_bytes
