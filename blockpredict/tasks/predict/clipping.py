"""Stopping a job whose values don't fit a `range` that the user did not choose."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from blockpredict.config import key_of
from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord, counter_part
from blockpredict.stages.output_stage import clipped_counter

_MOST_CLIPPED = 0.01
_GROWTH_BETWEEN_CHECKS = 1.25


class ClippingGuard:
    """Finds when over 1% of an output is clipped, even if no value of the blocks left were."""

    def __init__(
        self, plan: Plan, counters: Sequence[str], record: BlockRecord, masked: Flags
    ) -> None:
        self._plan, self._record, self._masked = plan, record, masked
        self._parts = {name: counter_part(index) for index, name in enumerate(counters)}
        rows = enumerate(zip(plan.config.output, plan.outputs, strict=True))
        self._guarded = [i for i, (asked, out) in rows if out.range not in (None, asked.range)]
        self._left = ~(record.done() | masked)  # since the done marks follow the news of a block
        self._left_count = int(self._left.sum())
        self._clipped = self._clipped_at_check = 0  # in this session

    def after_block(self, index: int, counts: Mapping[str, int]) -> StopRunError | None:
        """Take note of a done block, and check now and then."""
        self._left_count -= int(self._left[index])
        self._left[index] = False
        self._clipped += sum(counts[clipped_counter(output)] for output in self._guarded)
        has_grown = self._clipped > _GROWTH_BETWEEN_CHECKS * self._clipped_at_check
        return self.check() if has_grown or not self._left_count else None

    def check(self) -> StopRunError | None:
        """Return the error that stops the job, by the counts of all its sessions."""
        if not self._guarded:
            return None
        self._clipped_at_check = self._clipped
        left, entries = self._left & ~self._record.done(), self._record.read()
        done = ~(left | self._masked)
        voxels = int(entries.counts(self._parts["voxels"])[done].sum())
        most_voxels = voxels + self._voxels_in(left)
        for index in self._guarded:
            counts = entries.counts(self._parts[clipped_counter(index)])
            clipped = counts[done].sum() / len(self._plan.outputs[index].channels)
            if clipped > _MOST_CLIPPED * most_voxels:
                return self._error(index, clipped / voxels)
        return None

    def _voxels_in(self, blocks: np.ndarray) -> int:
        grid = self._plan.grid()
        rows = zip(grid.shape, grid.block_shape, strict=True)
        sides = [np.minimum(side, length - np.arange(0, length, side)) for length, side in rows]
        sizes = functools.reduce(np.multiply.outer, sides).ravel()
        return int(blocks.reshape(-1, len(grid)).sum(0) @ sizes)

    def _error(self, index: int, share: float) -> StopRunError:
        output, key = self._plan.outputs[index], key_of("output", index, len(self._plan.outputs))
        assert output.range
        ends = f"[{output.range[0]:g}, {output.range[1]:g}]"
        return StopRunError(
            f"{share:.1%} of the values of {output.path} so far lie outside {ends}, and were "
            f"clipped to fit {output.dtype}.\nSet model.activation, a wider {key}.range, "
            f"or {key}.dtype float32, and run with --overwrite. To accept the clipping and resume, "
            f"set {key}.range to {ends}."
        )
