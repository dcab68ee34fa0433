"""Reading a level of a job's outputs for a later stage, and comparing it with what was written."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore as ts
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import ceil_div, slices_of
from blockpredict.outputs.arrays import OutputArray
from blockpredict.outputs.chunks import checksum
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import state_folder

_BYTES_IN_FLIGHT = 32 << 20
_UNRECORDED = 0


class CheckedReader:
    """Reads a complete stage's product. A lost chunk, which zarr reads as zeros, stops the job.

    It holds four bytes of each chunk's checksum, since a worker may face 10^8 chunks.
    """

    def __init__(self, plan: Plan, stage: str, level: int) -> None:
        self._plan, self._level = plan, level
        self._record = BlockRecord(state_folder(plan), stage, len(plan.blocks(level)))
        self._array = functools.lru_cache(8)(lambda o, time: OutputArray(plan, o, level, time))
        most = max(math.prod(map(ceil_div, plan.block_shape, o.chunks)) for o in plan.outputs)
        self._tags = np.zeros((self._record.count, most * len(plan.outputs)), np.uint32)
        for _, pieces in self._record.pieces():
            self._tags[pieces["block"], pieces["part"]] = _tag(pieces["hash"])

    def read(self, output: OutputPlan, roi: Roi, time: int = 0) -> NDArray[Any]:
        """Return any region of an output, as c, z, y, x."""
        result = np.empty((math.prod(output.stored_channels), *roi.shape), output.dtype)
        for piece, values in self.pieces(output, roi, time):
            result[:, *slices_of(piece, roi)] = values
        return result

    def pieces(self, output: OutputPlan, roi: Roi, time: int) -> Iterator[tuple[Roi, NDArray[Any]]]:
        """Yield what each chunk holds of a region, which spares a copy."""
        array: OutputArray = self._array(output, time)
        at_once = max(2, _BYTES_IN_FLIGHT // (math.prod(output.chunks) * output.voxel_bytes))
        chunks = array.chunks.meeting(roi)
        while group := list(itertools.islice(chunks, at_once)):
            with ts.Batch() as batch:  # the chunks of a shard share the reads of its index
                running = [array.region(chunk).read(batch=batch) for chunk in group]
            for chunk, reading in zip(group, running, strict=True):
                values, shared = reading.result(), chunk.intersect(roi)
                self._check(array, chunk, time, checksum(values))
                yield shared, values[:, *slices_of(shared, chunk)]

    def _check(self, array: OutputArray, chunk: Roi, time: int, found: int) -> None:
        block, part = array.chunks.place(chunk, time)
        if self._tags[block, part] in (_UNRECORDED, _tag(np.array(found, np.uint64))):
            return
        # Two workers may have stored the block, each with its own rounding.
        if found not in self._last_checksums(block, part):
            when = f"t {time}, " if self._plan.time_points else ""
            raise StopRunError(
                f"A chunk of {array.output.array_path(self._level)} ({when}"
                f"{self._plan.describe_region(chunk)}) was deleted or altered after it was "
                "written.\nRun `blockpredict verify CONFIG --all --repair`. The same command then "
                "makes its block again."
            )

    def _last_checksums(self, block: int, part: int) -> list[int]:
        by_generation: dict[int, list[int]] = {}
        for generation, pieces in self._record.pieces():
            if own := pieces["hash"][
                (pieces["block"] == block) & (pieces["part"] == part)
            ].tolist():
                by_generation.setdefault(generation, []).extend(own)
        return by_generation[max(by_generation)] if by_generation else []


def _tag(checksums: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return checksums.astype(np.uint32) | np.uint32(1)
