"""The chunks of an output's array, as the numbered parts of its blocks."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import ceil_div, slices_of
from blockpredict.outputs.existing import file_shape, read_metadata
from blockpredict.plans import OutputPlan, Plan

BLANK = 0  # the checksum of a chunk of zeros, which needs no file
_BATCH = 2**16  # of chunks, to bound the memory


class Chunks:
    """Numbers the chunks within a block, so that those of a job's outputs alternate."""

    def __init__(self, plan: Plan, output: OutputPlan, level: int) -> None:
        self._plan, self._path = plan, output.array_path(level)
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
        blocks, numbers = blocks[is_own], parts[is_own] // self._outputs
        if not len(blocks):
            return np.empty(0, int)
        grid, ndim, shape = (
            self._blocks,
            self._plan.ndim,
            file_shape(read_metadata(self._path) or {}),
        )
        sides = [1, *shape[-ndim:]][-3:]
        files = (grid.times, *map(ceil_div, grid.shape, sides))

        def file_of(blocks: NDArray[Any], numbers: NDArray[Any]) -> Any:
            time, *cell = np.unravel_index(blocks, (grid.times, *grid.counts))
            within = np.unravel_index(numbers, self._counts)
            rows = zip(cell, grid.block_shape, within, self._shape, sides, strict=True)
            cells = [(a * block + b * chunk) // side for a, block, b, chunk, side in rows]
            return np.ravel_multi_index((time, *cells), files)

        present = [np.zeros(0, np.int64)]
        for keys in _stored_keys(self._path, len(shape)):
            times = keys[:, 0] if self._plan.time_points else 0
            stored = (times, keys[:, -3] if ndim == 3 else 0, keys[:, -2], keys[:, -1])
            present.append(np.ravel_multi_index(stored, files, "clip"))
        batches = (np.array_split(each, ceil_div(len(each), _BATCH)) for each in (blocks, numbers))
        wanted = np.concatenate(list(map(file_of, *batches)))
        lacking: NDArray[Any] = blocks[~np.isin(wanted, np.concatenate(present))]
        return lacking


def _stored_keys(array: str, rank: int) -> Iterator[NDArray[np.int64]]:
    """Yield the keys of the files in each folder of an array, as rows of numbers."""

    def fail(error: OSError) -> None:
        raise error  # a folder that can't be read has not lost its files

    for folder, folders, names in os.walk(array, onerror=fail, followlinks=True):
        above = [int(number) for number in re.findall(r"\d+", folder[len(array) :])]
        left = rank - len(above)
        folders[:] = [name for name in folders if (name.isdecimal() and left > 1) or name == "c"]
        # All names at once, since there may be millions.
        pattern = rf"/(?:c\.)?([0-9]+(?:\.[0-9]+){{{left - 1}}})(?=/)"
        if found := re.findall(pattern, f"/{'/'.join(names)}/"):
            keys = np.empty((len(found), rank), np.int64)
            keys[:, :-left] = above
            keys[:, -left:] = np.fromstring(".".join(found), np.int64, sep=".").reshape(-1, left)
            yield keys


def checksum(values: NDArray[Any]) -> int:
    """Return the checksum of a chunk."""
    flat = np.ascontiguousarray(values).ravel()
    # A glance at a few values mostly spares the pass over all.
    return xxhash.xxh3_64_intdigest(flat.data) if flat[::997].any() or flat.any() else BLANK
