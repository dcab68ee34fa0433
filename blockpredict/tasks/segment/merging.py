"""Joining the fragments of all blocks into objects, and numbering those."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.geometry.blocks import BlockGrid
from blockpredict.tasks.segment.fragments import COUNTER, MEASURES, Integers, pooled

Tables = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Objects:
    """The objects of a volume, in the order of their labels, and which one each fragment is in."""

    starts: Integers  # where each block's fragments begin in `labels`, and where the last ones end
    labels: NDArray[Any]  # 0 for a fragment of an object that is too small
    measures: NDArray[np.void]


@dataclass(frozen=True)
class Face:
    """The pairs of voxels between a block and the next one along an axis that are in fragments."""

    block: int
    axis: int
    tables: Tables  # of the first block
    where: NDArray[np.bool_]
    u: Integers  # the fragment on each side
    v: Integers


@dataclass(frozen=True)
class FragmentTables:
    """The tables of a time point's blocks. Here, fragments count from 0 through all blocks."""

    grid: BlockGrid
    read: Callable[[int], Tables | None]  # None for a block outside the mask
    # Given a name and a function, it returns the function's tables. They may be stored ones, of
    # these very fragments, so they must depend on no other setting than the fragments do.
    kept: Callable[[str, Callable[[], Tables]], Tables] = lambda _, make: make()

    def of_each_block(self) -> Iterator[tuple[int, Tables]]:
        for block in range(len(self.grid)):
            if (tables := self.read(block)) is not None:
                yield block, tables

    @cached_property
    def starts(self) -> Integers:
        """The number of each block's first fragment, and then the count of all."""
        counts = np.zeros(len(self.grid) + 1, np.int64)
        for block, tables in self.of_each_block():
            counts[block + 1] = len(tables["measures"])
        return counts.cumsum()

    def counters(self) -> Counter[str]:
        """Return the sums of what `Fragments.count` has recorded."""
        sums: Counter[str] = Counter()
        for _, tables in self.of_each_block():
            own = (name for name in tables if name.startswith(COUNTER))
            sums.update({name.removeprefix(COUNTER): int(tables[name]) for name in own})
        return sums

    def faces(self) -> Iterator[Face]:
        counts, starts = self.grid.counts, self.starts
        for block in np.flatnonzero(np.diff(starts)).tolist():
            tables = self.read(block)
            for axis, stride in enumerate((counts[1] * counts[2], counts[2], 1)):
                is_last = block // stride % counts[axis] == counts[axis] - 1
                if tables is None or is_last or (following := self.read(block + stride)) is None:
                    continue
                here, there = tables[f"high{axis}"], following[f"low{axis}"]
                where = (here != 0) & (there != 0)
                u = here[where].astype(np.int64) + (starts[block] - 1)
                v = there[where].astype(np.int64) + (starts[block + stride] - 1)
                yield Face(block, axis, tables, where, u, v)

    def connected(self, pairs: list[Integers]) -> tuple[int, Integers]:
        """Return how many groups these pairs of fragments leave, and the group of each fragment."""
        from scipy.sparse import coo_array, csgraph  # slow to import

        total, (u, v) = self.starts[-1], np.concatenate([np.zeros((0, 2), np.int64), *pairs]).T
        graph = coo_array((np.ones(len(u), bool), (u, v)), shape=(total, total))
        count, groups = csgraph.connected_components(graph, directed=False) if total else (0, u)
        return int(count), groups.astype(np.int64)

    def objects(self, groups: Integers, min_size: int) -> Objects:
        """Make an object of each group that is large enough, in the order of their first voxels."""
        parts = (tables["measures"] for _, tables in self.of_each_block())
        measures = np.concatenate([np.zeros(0, MEASURES), *parts])
        names, groups = np.unique(groups, return_inverse=True)
        objects = pooled(measures, groups, len(names))
        kept = np.flatnonzero(objects["voxels"] >= min_size)
        kept = kept[objects["first"][kept].argsort()]
        labels = np.zeros(len(names), np.min_scalar_type(len(kept)))
        labels[kept] = np.arange(1, len(kept) + 1)
        return Objects(self.starts, labels[groups], objects[kept])


def merge_touching(fragments: FragmentTables, min_size: int) -> Objects:
    """Join fragments that touch across a face between blocks."""
    pairs = [distinct_pairs(face.u, face.v) for face in fragments.faces()]
    return fragments.objects(fragments.connected(pairs)[1], min_size)


def merge_named(
    fragments: FragmentTables, min_size: int, more_links: Iterable[Integers] = ()
) -> Objects:
    """Join the fragments of `Fragments.named` by their names and links, and by `more_links`."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    blocks = [tables for _, tables in fragments.of_each_block()]
    parts = [tables[name].ravel() for name in ("names", "links") for tables in blocks]
    parts += map(np.ravel, more_links)
    names, ends = np.unique(np.concatenate([np.zeros(0, np.int64), *parts]), return_inverse=True)
    groups, links = np.split(ends, fragments.starts[-1:])
    if len(links):
        graph = coo_array(
            (np.ones(len(links) // 2, bool), (links[::2], links[1::2])), (len(names),) * 2
        )
        groups = csgraph.connected_components(graph, directed=False)[1][groups]
    return fragments.objects(groups, min_size)


def distinct_pairs(u: Integers, v: Integers) -> Integers:
    """Return each pair once. Neighbouring voxels mostly repeat it, so few are left to sort."""
    is_new = np.diff(u, prepend=-1) | np.diff(v, prepend=-1) != 0
    return np.unique(np.stack([u[is_new], v[is_new]], 1), axis=0)
