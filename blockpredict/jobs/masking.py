"""Which blocks a mask leaves out, and whether it has changed under any."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Roi

from blockpredict.config.quantities import format_list
from blockpredict.errors import VolumeError
from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.mask_record import MaskRecord
from blockpredict.stages.marks import Marks
from blockpredict.volumes.mask import EMPTY, UNREAD, Digests, Mask
from blockpredict.volumes.sources import Sources

PLANNING_SECONDS = 60.0
_ESTIMATE_SECONDS = 5.0
_REPORT_SECONDS = 5.0
# A mask with more than this under the ROI is looked at through its pyramid first.
_LARGE_BYTES = 1 << 30
_COARSE_BYTES = 256 << 20


@dataclass(frozen=True)
class Masking:
    """What planning has found out about the mask, for each block of level 0."""

    masked: Flags  # read in full, and wholly outside the mask
    digests: Digests | None = None  # to be stored, where the run has none yet
    changed: tuple[str, ...] = ()  # since the stored run, as a refusal puts it
    notes: tuple[str, ...] = ()
    to_redo: Flags | None = None  # the blocks whose mask has changed, if that is accepted


class MaskSurvey:
    """Reads a plan's mask block by block, for a limited time, and reports how far it is."""

    def __init__(
        self, plan: Plan, sources: Sources, report: Callable[[str], None] = lambda _: None
    ) -> None:
        self._plan, self._sources, self._report = plan, sources, report
        self._mask = sources.mask_on(plan) if sources.mask and sources.mask.is_written else None
        if self._mask:
            self._mask.values.check()
        self._roi, self._count = Roi(plan.begin, plan.shape), len(plan.grid())

    def for_new_run(self) -> Masking:
        if self._mask is None:
            return Masking(np.zeros(self._count, bool))
        # A coarse level can lose thin things, so it never says that a block is empty.
        digests = self._read(self._mask, ~self._seen_in_pyramid(self._mask), PLANNING_SECONDS)
        self._refuse_if_empty(digests)
        unread = np.count_nonzero(digests == UNREAD)
        note = (
            f"The mask is large, so workers read it for {unread:,} blocks, and skip the empty "
            "ones. A coarser mask plans faster."
        )
        return Masking(digests == EMPTY, digests, notes=(note,) if unread else ())

    def for_stored_run(self, folder: RunFolder, thorough: bool, accept: bool = False) -> Masking:
        """Read again all that the run has read. Unless `thorough`, stop after a minute.

        With `accept`, a change is no reason to refuse: those blocks are to be done again.
        """
        marks, record = Marks(folder, self._plan), MaskRecord(folder, self._plan)
        masked = marks.masked(0)[: self._count] if marks.exist() else None
        if self._mask is None:
            return Masking(np.zeros(self._count, bool))
        done = marks.done(0).reshape(-1, self._count).any(0)  # at any time point
        planned, known = record.planned(), record.known()
        if masked is None and planned is not None:
            masked = np.asarray(planned == EMPTY)
        wanted = known != UNREAD
        if planned is None and masked is not None:
            # Without digests, all that can be told is whether a block is empty.
            known[masked] = EMPTY
            wanted |= masked | done
        digests = self._read(self._mask, wanted, math.inf if thorough else PLANNING_SECONDS)
        differs = (digests != known) & (digests != UNREAD) & (known != UNREAD)
        if planned is None and masked is not None:
            differs |= (digests == EMPTY) & (known == UNREAD) & done
        if accept:
            differs |= done & (known == UNREAD)  # older runs have not recorded theirs
            # A block that is empty now is not skipped, since it must be set to 0.
            skipped = ~differs & (digests == EMPTY if masked is None else masked) & ~done
            return Masking(skipped, digests, to_redo=differs)
        unread = np.count_nonzero(wanted & (digests == UNREAD))
        note = f"`run` also checks that the mask is unchanged in {unread:,} more blocks."
        return Masking(
            self.for_new_run().masked & ~done if masked is None else masked,
            digests if planned is None else None,
            self._describe(differs),
            (note,) if unread else (),
        )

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

    def _describe(self, differs: Flags) -> tuple[str, ...]:
        if not differs.any():
            return ()
        first = self._plan.describe_block(int(differs.argmax()))
        return (
            f"the mask has changed in {np.count_nonzero(differs):,} block(s), first in {first}; "
            "`run --redo mask` does those again",
        )

    def _refuse_if_empty(self, digests: Digests) -> None:
        plan = self._plan
        if plan.mask is None or (digests != EMPTY).any():
            return
        facts = plan.mask.facts
        raise VolumeError(
            "The mask is 0 or absent in the whole region to predict.\n"
            f"  mask:   shape {list(facts.shape)}, voxel size {format_list(facts.voxel_size)}, "
            f"offset {format_list(facts.offset)} {facts.units or ''}\n"
            f"  output: shape {list(plan.shape)}, voxel size {format_list(plan.voxel_size)}, "
            f"offset {format_list(plan.offset)} {plan.units or ''}\n"
            "Check roi and mask.threshold, or correct mask.voxel_size, mask.offset and mask.units."
        )


def masked_blocks(plan: Plan, sources: Sources) -> Flags:
    """True for each block of level 0 outside the mask. For a large mask it is an estimate."""
    return MaskSurvey(plan, sources).estimate()
