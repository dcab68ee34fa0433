"""The chunks of an output's array, as the numbered parts of its blocks."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import ceil_div, slices_of
from blockpredict.outputs.store import stored_level
from blockpredict.plans import OutputPlan, Plan

BLANK = 0  # the checksum of a chunk of zeros, which needs no file


class Chunks:
    """Numbers the chunks within a block, so that those of a job's outputs alternate."""

    def __init__(self, plan: Plan, output: OutputPlan, level: int) -> None:
        self.files = stored_level(plan, output, level)
        self._blocks, self._shape = plan.blocks(level), output.chunks
        self._output, self._outputs = plan.outputs.index(output), len(plan.outputs)
        self._counts = tuple(map(ceil_div, plan.block_shape, output.chunks))

    def meeting(self, roi: Roi) -> Iterator[Roi]:
        """Yield the chunks that have a voxel of the region."""
        whole, rows = (
            Roi((0, 0, 0), self._blocks.shape),
            zip(roi.begin, roi.end, self._shape, strict=True),
        )
        for corner in itertools.product(*(range(b - b % n, e, n) for b, e, n in rows)):
            yield Roi(corner, self._shape).intersect(whole)

    def place(self, chunk: Roi, time: int) -> tuple[int, int]:
        """Return the block that a chunk belongs to, and which part of it the chunk is."""
        cell, within = np.divmod(chunk.begin, self._blocks.block_shape)
        block = np.ravel_multi_index((time, *cell), (self._blocks.times, *self._blocks.counts))
        number = np.ravel_multi_index(tuple(within // self._shape), self._counts)
        return int(block), int(number) * self._outputs + self._output

    def checksums(self, roi: Roi, values: NDArray[Any]) -> dict[int, int]:
        """Return the checksum of each chunk in a region of whole chunks, by its part."""
        return {
            self.place(chunk, 0)[1]: checksum(values[:, *slices_of(chunk, roi)])
            for chunk in self.meeting(roi)
        }

    def blocks_lacking_files(self, blocks: NDArray[Any], parts: NDArray[Any]) -> NDArray[Any]:
        """Given parts that were written to local files, return the blocks that have lost one."""
        is_own = parts % self._outputs == self._output
        return self.files.blocks_lacking_files(blocks[is_own], parts[is_own] // self._outputs)


def checksum(values: NDArray[Any]) -> int:
    """Return the checksum of a chunk."""
    flat = np.ascontiguousarray(values).ravel()
    # A glance at a few values mostly spares the pass over all.
    return xxhash.xxh3_64_intdigest(flat.data) if flat[::997].any() or flat.any() else BLANK
