"""What a run folder says of one stage's blocks: which are done, from what, and what they hold."""

import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.chunks import BLANK
from blockpredict.storage.files import append_durably, replace_file

Hashes = NDArray[np.uint64]  # one for each block
ENTRY = np.dtype([("block", "<u4"), ("part", "<i4"), ("hash", "<u8")])
# A part from 0 up is a piece of the block's product. Those below are what the block was made from,
# and what was counted in it.
MASK_PART = -2
_CLEARED_PART = -(2**29)  # the entries of earlier generations are of what is to be done again
UNKNOWN = 0  # as the hash of what a block was made from
_DISPUTED = 2**64 - 2  # no input has this hash, so a block that saw two matches neither


def input_part(index: int) -> int:
    return MASK_PART - 1 - index


def counter_part(index: int) -> int:
    return -(2**30) - index


class BlockRecord:
    """A stage's done marks, and the entries that its workers add before a block counts as done.

    Only the holder of the job's locks, or its block server, sets marks. Each writer of entries has
    a file of its own, since appends from two hosts may overlap.
    """

    def __init__(self, folder: Path, stage: str, count: int) -> None:
        self.count, self.marks_file = count, folder / f"{stage}.done"
        self.listing_file = folder / f"{stage}.listing"  # of its product, in a completion record
        self._folder, self._writer = folder / f"{stage}.entries", uuid.uuid4().hex

    def done(self) -> Flags:
        done = np.zeros(self.count, bool)
        try:
            stored = np.fromfile(self.marks_file, np.uint8, self.count)
        except FileNotFoundError:
            return done
        done[: len(stored)] = stored
        return done

    def mark(self, index: int) -> None:
        descriptor = os.open(self.marks_file, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(descriptor, b"\1", index)
        finally:
            os.close(descriptor)

    def set_done(self, done: Flags) -> None:
        replace_file(self.marks_file, done.tobytes(), durable=True)

    def clear(self, blocks: Flags, generation: int) -> None:
        """Mark blocks as not done. `generation` is the one in which they will be done again."""
        self.add_column(blocks & self.read().recorded(), _CLEARED_PART, UNKNOWN, generation)
        if ((done := self.done()) & blocks).any():
            self.set_done(done & ~blocks)

    def add_column(self, blocks: Flags, part: int, hashes: Hashes | int, generation: int) -> None:
        """Store one part of many blocks. `hashes` has one for each chosen block."""
        entries = np.empty(np.count_nonzero(blocks), ENTRY)
        entries["block"], entries["part"], entries["hash"] = np.flatnonzero(blocks), part, hashes
        self._append(entries, generation, "none")

    def add(
        self, entries: Iterable[tuple[int, int, int]], generation: int, device: str = "cpu"
    ) -> None:
        """Store the hashes of parts of blocks durably. `generation` is the plan's."""
        self._append(np.fromiter(entries, ENTRY), generation, device)

    def _append(self, entries: NDArray[np.void], generation: int, device: str) -> None:
        if len(entries):
            file = self._folder / f"{generation}-{device}-{self._writer}.bin"
            append_durably(file, entries.tobytes())

    def devices(self) -> set[str]:
        """The kinds of device that have computed blocks, each with a rounding of its own."""
        return {file.name.split("-")[1] for file in self._folder.glob("*-*-*.bin")} - {"none"}

    def pieces(self) -> Iterator[tuple[int, NDArray[np.void]]]:
        """Yield the checksums of the product a file at a time, oldest generation first."""
        files = self._folder.glob("*-*-*.bin")
        for generation, file in sorted((int(f.name.partition("-")[0]), f) for f in files):
            entries = np.fromfile(file, ENTRY, file.stat().st_size // ENTRY.itemsize)
            yield generation, entries[(entries["part"] >= 0) & (entries["block"] < self.count)]

    def read(self) -> "Entries":
        """Read all entries. Read the marks first, since a live run adds entries before marks."""
        stored: dict[int, bytearray] = defaultdict(bytearray)
        for file in self._folder.glob("*-*-*.bin"):
            content = stored[int(file.name.partition("-")[0])]
            content += file.read_bytes()
            del content[len(content) - len(content) % ENTRY.itemsize :]  # a torn entry
        return Entries([np.frombuffer(stored[each], ENTRY) for each in sorted(stored)], self.count)


class Entries:
    """The entries of one stage, by generation. A block that was done again has several.

    There may be millions, and `compress` picks them several times as fast as an index does.
    """

    def __init__(self, generations: list[NDArray[np.void]], count: int) -> None:
        self._generations = [
            each if each["block"].max(initial=0) < count else each[each["block"] < count]
            for each in generations
        ]
        self._count = count

    def recorded(self) -> Flags:
        """Return the blocks that were stored, and not cleared since, whatever their marks say."""
        recorded = np.zeros(self._count, bool)
        for entries in self._generations:
            is_cleared = entries["part"] == _CLEARED_PART
            recorded[entries["block"][is_cleared]] = False
            recorded[entries["block"][~is_cleared]] = True
        return recorded

    def made_from(self, part: int) -> Hashes:
        """Return the hash of an input or of the mask, as each block last saw it."""
        hashes = np.full(self._count, UNKNOWN, np.uint64)
        for entries in self._generations:
            entries = entries.compress(entries["part"] == part)
            hashes[entries["block"]] = UNKNOWN
            known = entries[entries["hash"] != UNKNOWN]
            hashes[known["block"]] = known["hash"]
            hashes[known["block"][hashes[known["block"]] != known["hash"]]] = _DISPUTED
        return hashes

    def counts(self, part: int) -> NDArray[np.int64]:
        """Return a counter of each block, from the last time that it was done."""
        counts = np.zeros(self._count, np.int64)
        for entries in self._generations:
            entries = entries.compress(entries["part"] == part)
            counts[entries["block"]] = entries["hash"]
        return counts

    def written(self) -> NDArray[np.void]:
        """Return the entries of the pieces that were not blank when their block was last done."""
        found, is_superseded = [np.empty(0, ENTRY)], np.zeros(self._count, bool)
        for entries in reversed(self._generations):
            pieces = entries.compress(entries["part"] >= 0)
            is_current = ~is_superseded[pieces["block"]]
            is_superseded[pieces["block"]] = True
            found.append(pieces.compress(is_current & (pieces["hash"] != BLANK)))
        return np.concatenate(found)

    def checksums(self, block: int) -> dict[int, set[int]]:
        """Return the hashes of each part of a block, from each time since it was last cleared."""
        blocks, entries = self._by_block
        begin, end = blocks.searchsorted([block, block + 1])
        found = defaultdict(set)
        for _, part, checksum in entries[begin:end].tolist():
            found[part].add(checksum)
        return dict(found)

    @cached_property
    def _by_block(self) -> tuple[NDArray[np.int64], NDArray[np.void]]:
        current, is_cleared = [np.empty(0, ENTRY)], np.zeros(self._count, bool)
        for each in reversed(self._generations):
            current.append(each[(each["part"] >= -1) & ~is_cleared[each["block"]]])
            is_cleared[each["block"][each["part"] == _CLEARED_PART]] = True
        entries = np.concatenate(current)
        entries = entries[entries["block"].argsort()]
        return entries["block"].astype(np.int64), entries
