"""The search of one volume for edits under finished blocks.

The sizes and times of its files say which blocks to read again, and only their hashes say what has
changed. So a copy is no change.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.geometry.blocks import Flags
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.jobs import migrations
from blockpredict.jobs.block_inputs import BlockSource
from blockpredict.jobs.effort import Effort
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import MASK_PART, UNKNOWN, Hashes
from blockpredict.stages.job_record import JobRecord
from blockpredict.stages.stage import Stage
from blockpredict.storage.listing import Listing
from blockpredict.volumes.files import VolumeFiles
from blockpredict.volumes.mask import EMPTY
from blockpredict.volumes.resampled import changed_with_level

Place = tuple[int | None, Roi]  # a volume's time point, or None for all, and a box of its voxels
_READING_THREADS, _BLOCKS_AT_ONCE = 4, 16
_REPORT_SECONDS = 5.0


class Pace:
    """Reports the progress of a search now and then, and says when its time is up."""

    def __init__(self, report: Callable[[str], None], seconds: float = math.inf) -> None:
        self._report, self._reported = report, time.monotonic()
        self._end = self._reported + seconds

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self._end

    def report(self, text: str) -> None:
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            self._report(text)


@dataclass
class Edits:
    """What a search has found. Blocks are given by the name of their stage."""

    blocks: dict[str, Flags] = field(default_factory=dict)  # made from other voxels than today's
    is_touched: bool = False  # whether any voxel of the volume may have changed
    unread: int = 0  # the blocks that there was no time for
    # For the blocks whose record has no hash: which they are, and the hash to give each.
    first_hashes: dict[str, tuple[Flags, Hashes]] = field(default_factory=dict)


class WatchedVolume:
    """An input or the mask, with the listing of its files under which the blocks were made."""

    def __init__(self, source: BlockSource, record: JobRecord, pace: Pace) -> None:
        self.source, self._record, self._pace = source, record, pace
        self._stages = [stage for stage in record.stages.values() if source.is_read_by(stage)]
        self.listing: Listing | None = None

    @cached_property
    def files(self) -> VolumeFiles | None:
        """Its files, unless they can't be listed."""
        source, plan = self.source, self._record.plan
        # Statistics are of the whole volume.
        roi = source.volume.roi if plan.statistics(0) else Roi((0, 0, 0), (0, 0, 0))
        sampling = [stage for stage in self._record.stages.values() if stage.samples_input]
        for stage, point in itertools.product(self._stages + sampling, range(plan.time_count)):
            roi = roi.union(source.region(stage, Roi((0, 0, 0), stage.blocks.shape), point))
        return VolumeFiles.of(source.volume, sorted(set(source.times())), roi)

    def begin_watching(self, insists: bool = False) -> None:
        """List the files, before any block is read. With `insists`, despite `assume_unchanged`."""
        if insists or not self.source.setting.assume_unchanged:
            self.listing = self._list()

    def is_as_listed(self) -> bool:
        """List the files again. True if none has changed, or if they are not watched."""
        return not (self.listing and (now := self._list()) and now.differences(self.listing))

    def store_listing(self, folder: Path) -> None:
        """Vouch that all done blocks are of the listed files."""
        if self.listing:
            self.listing.write(folder / f"{self.source.name}.listing")
        self.source.store_state(folder)

    def blocks_reaching(self, places: Sequence[Place] | None) -> dict[str, Flags]:
        """Return the blocks that depend on a voxel of these places. None stands for anywhere."""
        found = {}
        for stage in self._stages:
            flags = np.full((stage.blocks.times, stage.blocks.per_time), places is None)
            for point, own in enumerate(self.source.times()[: len(flags)]):
                if boxes := [box for when, box in places or () if when in (None, own)]:
                    reach = functools.partial(self.source.region, stage, time=point)
                    flags[point] = stage.blocks.reaching(boxes, reach)
            found[stage.name] = flags.ravel()
        return found

    def search(
        self,
        was: VolumeInfo | None,
        replaced: Sequence[Roi],
        is_finished: bool,
        insists: bool,
        effort: Effort,
        asked: Sequence[Roi],
    ) -> Edits:
        """Compare the done blocks with the volume as it is now.

        `was` is the volume as the run has it on record, if at all, and `replaced` where other
        sections are read since. With `insists`, `assume_unchanged` does not count.
        `asked` has the boxes that will be done again anyway.
        """
        source, now = self.source, self.source.volume.info
        boxes = _newly_redone(was.as_read, now.as_read) if was else []
        redone = [changed_with_level(now, box) for box in boxes]
        redone += [copy for box in redone for copy in source.volume.copies_of(box)]
        is_replaced = was is None or was.as_read.run_id != now.as_read.run_id
        stored = Listing.read(self._record.folder / f"{source.name}.listing")
        self.begin_watching(insists)
        places = None if is_replaced else self._suspect_places(stored, redone, insists)
        if places is not None:
            places += [(None, box) for box in replaced]
        # What can't be listed is read in full, which only a thorough search has time for.
        reads = effort.is_thorough or self.listing is not None or places is not None
        edits = Edits(is_touched=reads and places != [])
        suspects = self.blocks_reaching(places)
        for stage in (stage for stage in self._stages if suspects[stage.name].any()):
            made, recorded = self._recorded(stage, is_finished)
            wanted = suspects[stage.name] & made
            unknown, changed = wanted & (recorded == UNKNOWN), np.zeros_like(wanted)
            if unknown.any():
                is_touched = bool(stored) or is_replaced
                known = [*redone, *replaced, *asked]
                changed = unknown & self._doubted(stage, known, is_touched, insists)
                wanted &= ~changed & (effort.will_run | ~unknown)
            hashes, is_read = self._hashes(stage, wanted & reads)
            edits.blocks[stage.name] = changed | (is_read & ~unknown & (hashes != recorded))
            edits.first_hashes[stage.name] = is_read & unknown, hashes[is_read & unknown]
            edits.unread += int(np.count_nonzero(wanted & ~is_read))
        return edits

    def _suspect_places(
        self, stored: Listing | None, redone: Sequence[Roi], insists: bool
    ) -> list[Place] | None:
        """Return where the volume may differ from what done blocks saw, or None for anywhere."""
        is_output = self.source.volume.info.as_read.run_id
        if self.listing and self.files:
            if stored is None:
                return None
            keys = self.listing.differences(stored)
            # The attributes of our own outputs change with each redo, and hold no voxel.
            return self.files.places(filter(self.files.holds_voxels, keys) if is_output else keys)
        is_trusted = not insists and (self.source.setting.assume_unchanged or is_output)
        return [(None, box) for box in redone] if is_trusted else None

    def _recorded(self, stage: Stage[Plan], is_finished: bool) -> tuple[Flags, Hashes]:
        """Return the blocks that were made, or skipped for this mask, and the hash of each."""
        record = self._record.of[stage.name]
        made, entries = record.done(), record.read()
        # Marks that are lost come back from the record, so those blocks count too.
        if is_finished or not record.marks_file.exists():
            made |= entries.recorded()
        hashes = entries.made_from(self.source.part)
        if self.source.part == MASK_PART:
            made |= (is_masked := self._record.masked(stage.name))
            hashes[is_masked] = EMPTY
        return made, hashes

    def _doubted(
        self, stage: Stage[Plan], known: Sequence[Roi], is_touched: bool, insists: bool
    ) -> Flags:
        """Return the blocks that may be stale if they have no hash. `known` are edited boxes."""
        sampled = migrations.sampled_edits(
            self._record, self.source, insists, lambda: self._pace.is_over
        )
        is_vague = is_touched or not all(any(map(box.intersects, known)) for box in sampled)
        return self.blocks_reaching(None if is_vague else [(None, b) for b in known])[stage.name]

    def _hashes(self, stage: Stage[Plan], wanted: Flags) -> tuple[Hashes, Flags]:
        """Hash these blocks, as far as the time goes. Also return which were reached."""
        hashes, is_read = np.full(len(wanted), UNKNOWN, np.uint64), np.zeros_like(wanted)
        is_masked = self._record.masked(stage.name)

        def digest(index: int) -> int:
            try:
                return self.source.digest(stage, index, bool(is_masked[index]))
            except Exception:  # Each library has its own. What can't be read now has changed.
                return UNKNOWN

        with ThreadPoolExecutor(_READING_THREADS) as pool:
            for indices, share in _in_batches(np.flatnonzero(wanted)):
                hashes[indices], is_read[indices] = list(pool.map(digest, indices)), True
                self._pace.report(f"Searching {self.source.volume.key} for edits: {share:.1%}")
                if self._pace.is_over:
                    break
        return hashes, is_read

    def _list(self) -> Listing | None:
        def counted(files: int) -> None:
            self._pace.report(f"Listing the files of {self.source.volume.key}: {files:,}")

        return self.files.listing(counted=counted) if self.files else None


def _in_batches(indices: np.ndarray) -> Iterator[tuple[list[int], float]]:
    """Yield some indices at a time, with the share of all that they complete."""
    for start in range(0, len(indices), _BLOCKS_AT_ONCE):
        batch = indices[start : start + _BLOCKS_AT_ONCE].tolist()
        yield batch, (start + len(batch)) / len(indices)


def _newly_redone(before: VolumeInfo, after: VolumeInfo) -> list[Roi]:
    """Return where the job that wrote a volume has redone it since, in the volume's voxels."""
    regions = []
    for box in set(after.redone) - set(before.redone):
        ratio = np.divide(after.shape, box.within)  # below 1 for a lower level
        begin = Coordinate(
            math.floor(b * r) - int(r < 1) for b, r in zip(box.begin, ratio, strict=True)
        )
        end = Coordinate(math.ceil(e * r) + int(r < 1) for e, r in zip(box.end, ratio, strict=True))
        regions.append(Roi(begin, end - begin))
    return regions
