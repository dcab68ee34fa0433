"""The tiles of one grid, and how the labels of neighbouring ones become objects."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import BlockGrid, Triple, slices_of, triple
from blockpredict.tasks.segment.fragments import Fragments, Integers, Labels
from blockpredict.tasks.segment.merging import FragmentTables

_LABEL_BITS = 31  # of a name. The others are its tile's number.


@dataclass(frozen=True)
class Tiling:
    """Tiles from voxel 0 on. Each sees its core and `context` around it, within the volume."""

    grid: BlockGrid
    context: Triple

    @property
    def is_of_sections(self) -> bool:
        return self.grid.block_shape[0] == 1 and not self.context[0]

    @property
    def cut_axes(self) -> list[int]:
        """The axes along which tiles cut through objects."""
        return [axis for axis in range(self.is_of_sections, 3) if self.grid.counts[axis] > 1]

    def within(self, block: Roi) -> list[int]:
        """Return the tiles whose cores make a block."""
        side = Coordinate(self.grid.block_shape)
        cells = block.snap_to_grid(side) / side
        ranges = np.ix_(*map(range, cells.begin, cells.end))
        tiles: list[int] = np.ravel(np.ravel_multi_index(ranges, self.grid.counts)).tolist()
        return tiles

    def seen(self, tile: int) -> Roi:
        more = Coordinate(self.context)
        return self.grid.roi(tile).grow(more, more).intersect(Roi((0, 0, 0), self.grid.shape))

    def neighbours(self, tile: int) -> Iterator[int]:
        counts = self.grid.counts
        for axis, step in itertools.product(self.cut_axes, (-1, 1)):
            cell = list(np.unravel_index(tile, counts))
            cell[axis] += step
            if 0 <= cell[axis] < counts[axis]:
                yield int(np.ravel_multi_index(cell, counts))

    def stored(self, block: Roi, segment: Callable[[int], Labels | None]) -> Fragments:
        """Segment a block's tiles, and pack all that each sees. None stands for no objects."""
        found = {t: each for t in self.within(block) if (each := segment(t)) is not None}
        large = [_names(t, self._reaching_out(t, labels)) for t, labels in found.items()]
        # It has no fragments of its own: `joined` makes those.
        packed = Fragments.named(np.zeros((1, 1, 1), np.uint8), _NONE, block, self.grid.shape)
        packed.tables |= {
            "tiles": np.array(list(found), np.int64),
            "seen": np.concatenate([np.zeros(0, np.uint8), *(s.ravel() for s in found.values())]),
            "starts": np.cumsum([0, *(labels.size for labels in found.values())]),
            "large": np.concatenate([_NONE, *large]),
        }
        return packed

    def joined(self, block: Roi, stored: FragmentTables) -> Fragments:
        """Make a fragment of each label in a core, and link it to its match in each next tile."""
        tiles, counted = _StoredTiles(self, stored), Counter[str]()
        labels, names, links, count = np.zeros(block.shape, np.uint32), [_NONE], [_NO_LINKS], 0
        for tile in filter(None, map(tiles.get, self.within(block))):
            core = tile.within(self.grid.roi(tile.number))
            kept, numbers = _present(core), np.zeros(int(tile.labels.max()) + 1, np.uint32)
            numbers[kept] = np.arange(count + 1, count + len(kept) + 1)
            labels[slices_of(self.grid.roi(tile.number), block)] = numbers[core]
            names.append(_names(tile.number, kept))
            count += len(kept)
            uncounted, whole = tile.large, np.setdiff1d(kept, tile.large)
            for other in filter(None, map(tiles.get, self.neighbours(tile.number))):
                both = tile.roi.intersect(other.roi)
                if both.empty:
                    continue
                own, theirs = _matches(tile.within(both), other.within(both))
                if other.number > tile.number:
                    links.append(
                        np.stack([_names(tile.number, own), _names(other.number, theirs)], 1)
                    )
                else:  # a large object counts in the first of its tiles
                    uncounted = np.setdiff1d(uncounted, own[np.isin(theirs, other.large)])
                beyond = _present(tile.within(both.intersect(self.grid.roi(other.number))))
                counted["unmatched"] += len(np.setdiff1d(np.intersect1d(whole, beyond), own))
            counted["large"] += len(uncounted)
        fragments = Fragments.named(
            labels, np.concatenate(names), block, self.grid.shape, np.concatenate(links)
        )
        fragments.count(**counted)
        return fragments

    def _reaching_out(self, tile: int, labels: Labels) -> Integers:
        """Return the labels of a tile's core that reach the end of its context."""
        seen, faces = self.seen(tile), [np.zeros(0, labels.dtype)]
        for axis in self.cut_axes:
            ends = [0] * (seen.begin[axis] > 0) + [-1] * (seen.end[axis] < self.grid.shape[axis])
            faces += (labels.take(end, axis).ravel() for end in ends)
        core = labels[slices_of(self.grid.roi(tile), seen)]
        return np.intersect1d(_present(core), _present(np.concatenate(faces)))


_NONE, _NO_LINKS = np.zeros(0, np.int64), np.zeros((0, 2), np.int64)


@dataclass(frozen=True)
class _Tile:
    """The labels of all that one tile sees."""

    number: int
    roi: Roi
    labels: Labels
    large: Integers  # see `Tiling._reaching_out`

    def within(self, roi: Roi) -> Labels:
        return self.labels[slices_of(roi, self.roi)]


class _StoredTiles:
    """Finds tiles in the files of `Tiling.stored`, and reads each file once."""

    def __init__(self, tiling: Tiling, stored: FragmentTables) -> None:
        self._tiling, self._stored = tiling, stored
        self._blocks: dict[int, dict[int, _Tile]] = {}

    def get(self, tile: int) -> _Tile | None:
        blocks = self._stored.grid
        cell = self._tiling.grid.roi(tile).begin // Coordinate(blocks.block_shape)
        block = int(np.ravel_multi_index(triple(cell), blocks.counts))
        if block not in self._blocks:
            self._blocks[block] = {each.number: each for each in self._unpacked(block)}
        return self._blocks[block].get(tile)

    def _unpacked(self, block: int) -> Iterator[_Tile]:
        if (tables := self._stored.read(block)) is None:
            return
        owners, large = np.divmod(tables["large"], 1 << _LABEL_BITS)
        parts = np.split(tables["seen"], tables["starts"][1:-1])
        for tile, labels in zip(tables["tiles"].tolist(), parts, strict=False):
            roi = self._tiling.seen(tile)
            yield _Tile(tile, roi, labels.reshape(roi.shape), large[owners == tile])


def _names(tile: int, labels: Integers) -> Integers:
    return labels + (tile << _LABEL_BITS)


def _present(labels: NDArray[Any]) -> Integers:
    return np.flatnonzero(np.bincount(labels.ravel())[1:]) + 1


def _matches(one: Labels, other: Labels) -> tuple[Integers, Integers]:
    """Return the pairs of labels whose IoU is above 0.5."""
    a, b = one.astype(np.int64).ravel(), other.astype(np.int64).ravel()
    pairs, shared = np.unique((a << _LABEL_BITS | b)[(a > 0) & (b > 0)], return_counts=True)
    own, theirs = np.divmod(pairs, 1 << _LABEL_BITS)
    is_match = 3 * shared > np.bincount(a)[own] + np.bincount(b)[theirs]
    return own[is_match], theirs[is_match]
