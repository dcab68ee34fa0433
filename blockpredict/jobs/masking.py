"""Which blocks a mask leaves out."""

import time
from collections.abc import Callable

import numpy as np
from funlib.geometry import Roi

from blockpredict.config.quantities import format_list
from blockpredict.errors import VolumeError
from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.volumes.mask import EMPTY, UNREAD, Digests, Mask
from blockpredict.volumes.sources import Sources

PLANNING_SECONDS = 60.0
_ESTIMATE_SECONDS = 5.0
_REPORT_SECONDS = 5.0
# A mask with more than this under the ROI is looked at through its pyramid first.
_LARGE_BYTES = 1 << 30
_COARSE_BYTES = 256 << 20


class MaskScan:
    """Reads a plan's mask block by block, for a limited time, and reports how far it is."""

    def __init__(
        self, plan: Plan, sources: Sources, report: Callable[[str], None] = lambda _: None
    ) -> None:
        self._plan, self._sources, self._report = plan, sources, report
        self._mask = sources.mask_on(plan) if sources.mask and sources.mask.is_written else None
        if self._mask:
            self._mask.values.check()
        self._roi, self._count = Roi(plan.begin, plan.shape), len(plan.grid())

    def outside(self) -> tuple[Flags, list[str]]:
        """Return the blocks that were read in full and are outside, and a note if any is unread."""
        if self._mask is None:
            return np.zeros(self._count, bool), []
        # A coarse level can lose thin things, so it never says that a block is empty.
        digests = self._read(self._mask, ~self._seen_in_pyramid(self._mask), PLANNING_SECONDS)
        self._refuse_if_empty(digests)
        unread = np.count_nonzero(digests == UNREAD)
        note = (
            f"The mask is large, so workers read it for {unread:,} blocks, and skip the empty "
            "ones. A coarser mask plans faster."
        )
        return digests == EMPTY, [note] if unread else []

    def estimate(self) -> Flags:
        """The blocks that are probably outside the mask, found in a few seconds."""
        if self._mask is None:
            return np.zeros(self._count, bool)
        seen = self._seen_in_pyramid(self._mask)
        digests = self._read(self._mask, ~seen, _ESTIMATE_SECONDS)
        self._refuse_if_empty(digests)
        outside: Flags = ~seen & (digests <= EMPTY) if seen.any() else digests == EMPTY
        return outside

    def _seen_in_pyramid(self, mask: Mask) -> Flags:
        is_large = mask.bytes_under(self._roi) > _LARGE_BYTES
        coarse = self._sources.coarse_mask_on(self._plan, _COARSE_BYTES) if is_large else None
        if coarse is None:
            return np.zeros(self._count, bool)
        seen: Flags = self._read(coarse, np.ones(self._count, bool), PLANNING_SECONDS / 2) > EMPTY
        return seen

    def _read(self, mask: Mask, wanted: Flags, seconds: float) -> Digests:
        """The digests of the wanted blocks, as far as the time goes. Some others may come too."""
        block, counts = np.array(self._plan.block_shape), self._plan.grid().counts
        batch = np.array(mask.blocks_per_piece(self._plan.block_shape))
        batches = wanted.reshape(counts)
        for axis, side in enumerate(batch):
            batches = np.logical_or.reduceat(batches, np.arange(0, counts[axis], side), axis)
        digests, numbers = np.full(counts, UNREAD, np.uint64), np.flatnonzero(batches)
        start = reported = time.monotonic()
        for position, number in enumerate(numbers, 1):
            first = np.unravel_index(number, batches.shape) * batch
            roi = (Roi(first * block, batch * block) + self._plan.corner).intersect(self._roi)
            digests[tuple(map(slice, first, first + batch))] = mask.block_digests(
                roi, self._plan.block_shape
            )
            now = time.monotonic()
            if now - reported >= _REPORT_SECONDS:
                reported = now
                self._report(f"Reading the mask: {position / len(numbers):.1%}")
            if now - start >= seconds:
                break
        return digests.ravel()

    def _refuse_if_empty(self, digests: Digests) -> None:
        plan = self._plan
        if plan.mask is None or (digests != EMPTY).any():
            return
        info = plan.mask.info
        raise VolumeError(
            "The mask is 0 or absent in the whole region to predict.\n"
            f"  mask:   shape {list(info.shape)}, voxel size {format_list(info.voxel_size)}, "
            f"offset {format_list(info.offset)} {info.units or ''}\n"
            f"  output: shape {list(plan.shape)}, voxel size {format_list(plan.voxel_size)}, "
            f"offset {format_list(plan.offset)} {plan.units or ''}\n"
            "Check roi and mask.threshold, or correct mask.voxel_size, mask.offset and mask.units."
        )


def masked_blocks(plan: Plan, sources: Sources) -> Flags:
    """True for each block of level 0 outside the mask. For a large mask it is an estimate."""
    return MaskScan(plan, sources).estimate()
