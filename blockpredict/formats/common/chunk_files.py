"""Telling an absent chunk, which reads as the fill value, from one that is unreachable."""

import itertools
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.volumes.folders import InputFolder
from blockpredict.volumes.stored import ArrayFiles, Slices, StoredArray

Cell = tuple[int, ...]

_SAMPLED = 128
_AT_ONCE = 16
# A box's chunks are looked up by name if they are this few, and at most this share of all.
_MOST_NAMED, _SHARE_NAMED = 1 << 20, 0.25


@dataclass(frozen=True)
class ChunkFiles:
    """The files of a chunked array: one for each cell of a grid, in numpy's order of axes."""

    folder: InputFolder
    shape: Sequence[int]
    sides: Sequence[int]  # of a chunk, or of a shard
    name: Callable[[Cell], str]
    # Other names that a writer may have used, under which the reader would not find the chunk.
    aliases: Callable[[Cell], Iterable[str]] = lambda cell: ()

    @property
    def counts(self) -> list[int]:
        return [-(-length // side) for length, side in zip(self.shape, self.sides, strict=True)]

    def sample(self) -> list[Cell]:
        """Return all cells of a small grid, or a fixed sample; the centre and corner first."""
        grid = self.counts
        others: Iterable[Cell]
        if math.prod(grid) <= _SAMPLED:
            others = itertools.product(*map(range, grid))
        else:
            choice = random.Random(0)
            others = (tuple(map(choice.randrange, grid)) for _ in range(_SAMPLED))
        first = [tuple(count // 2 for count in grid), (0,) * len(grid)] if all(grid) else []
        return list(dict.fromkeys([*first, *others]))

    def first_answer(self, ask: Callable[[Cell], str | None]) -> str | None:
        """Call `ask` on the sampled cells, and return the first result that is not None.

        Most arrays need only one call.
        """
        cells = self.sample()
        batches = [cells[:1], *(cells[i : i + _AT_ONCE] for i in range(1, len(cells), _AT_ONCE))]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            answers = (answer for batch in batches for answer in pool.map(ask, batch))
            return next((answer for answer in answers if answer is not None), None)

    def cells_in(self, slices: Slices) -> Iterator[Cell]:
        return itertools.product(*self._ranges(slices))

    def _ranges(self, slices: Slices) -> list[range]:
        pairs = zip(slices, self.sides, strict=True)
        return [range(s.start // n, -(-s.stop // n)) for s, n in pairs]

    def names_under(self, boxes: Sequence[Slices]) -> list[str] | None:
        """Return the names of the boxes' chunks, or None if listing the folder is quicker."""
        grids = dict.fromkeys(tuple(self._ranges(box)) for box in boxes)
        count = sum(math.prod(map(len, grid)) for grid in grids)
        if count > min(_MOST_NAMED, _SHARE_NAMED * math.prod(self.counts)):
            return None
        return list({self.name(cell) for grid in grids for cell in itertools.product(*grid)})

    def boxes_in(self, name: str, step: int = 1) -> list[Slices]:
        """Return the box of a chunk named by its cell, backwards with a `step` of -1; or []."""
        cell = tuple(map(int, re.findall(r"\d+", name)))[::step]
        if len(cell) != len(self.sides):
            return []
        return [tuple(slice(i * n, (i + 1) * n) for i, n in zip(cell, self.sides, strict=True))]

    def listed(self, stored: StoredArray, metadata: Sequence[str], step: int = 1) -> StoredArray:
        """Add the list of its files to an array. `metadata` names those that describe a folder."""
        folders = [self.folder.location, *(a.location for a in stored.ancestors if a.attributes)]
        files = ArrayFiles(
            (self.folder.location,),
            tuple(f"{folder}/{name}" for folder in folders for name in metadata),
            lambda name: self.boxes_in(name, step),
            self.names_under,
        )
        return replace(stored, list_files=lambda: files) if self.folder.local else stored

    def fault_of(self, cell: Cell) -> str | None:
        """Explain why a cell's chunk is unreachable. Return None if it is simply absent."""
        if link := self.folder.dangling_link(self.name(cell)):
            return link
        for alias in self.aliases(cell):
            if self.folder.has(alias) and not self.folder.has(self.name(cell)):
                return (
                    f"has a chunk under the name {alias}, where {self.name(cell)} is expected. "
                    "Store all chunks in one way, and say which in the metadata."
                )
        return None


def checked(stored: StoredArray, files: ChunkFiles, by_voxels: bool = False) -> StoredArray:
    """Wrap an array so that unreachable chunks raise, and warn if it seems to have no chunks.

    With `by_voxels`, a cell is checked by its voxels and not by its file, which may be a huge
    shard.
    """

    def evidence(cell: Cell) -> str | None:
        if link := files.folder.dangling_link(files.name(cell)):
            raise VolumeError(link)
        try:
            if by_voxels:
                return None if _is_blank(stored.read(first_chunk(cell)), stored) else "voxels"
            return "file" if files.folder.has(files.name(cell)) else None
        except (ValueError, OSError):
            return "fault"  # The block that needs this chunk will report it.

    def first_chunk(cell: Cell) -> Slices:
        axes = zip(cell, files.sides, stored.chunks or files.sides, stored.shape, strict=True)
        return tuple(slice(i * side, min(i * side + chunk, n)) for i, side, chunk, n in axes)

    def reread(slices: Slices) -> np.ndarray:
        """Read again and check blank chunks. Only reads that may hold an absent one pay this."""
        voxels = (stored.reread or stored.read)(slices)
        blank = [
            cell
            for cell in files.cells_in(slices)
            if _is_blank(voxels[_part_of(cell, files.sides, slices)], stored)
        ]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            faults = (map if files.folder.local else pool.map)(files.fault_of, blank)
            if fault := next(filter(None, faults), None):
                raise OSError(f"The array {fault}")  # OSError fails only this block.
        return voxels

    warnings = stored.warnings
    if files.first_answer(evidence) is None:
        warnings += (
            f"has no chunk at any of the {len(files.sample())} places sampled, so it reads as "
            f"{stored.fill_value} there. Unless it is that sparse, check that it was copied whole",
        )
    return replace(stored, reread=reread, warnings=warnings)


def _part_of(cell: Cell, sides: Sequence[int], slices: Slices) -> Slices:
    """Return where a cell lies in the array that was read for `slices`."""
    return tuple(
        slice(max(index * side - read.start, 0), (index + 1) * side - read.start)
        for index, side, read in zip(cell, sides, slices, strict=True)
    )


def _is_blank(voxels: np.ndarray, stored: StoredArray) -> bool:
    fill = stored.fill_value
    return bool((np.isnan(voxels) if np.isnan(fill) else voxels == fill).all())
