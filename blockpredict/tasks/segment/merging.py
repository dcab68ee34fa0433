"""Joining the fragments of all blocks into objects, in bounded memory."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from blockpredict.geometry.blocks import BlockGrid
from blockpredict.tasks.segment.fragments import COUNTER, Integers
from blockpredict.tasks.segment.joins import Joins
from blockpredict.tasks.segment.numbering import Objects, numbered
from blockpredict.tasks.segment.ranges import Scratch

Tables = Mapping[str, NDArray[Any]]


class Series(Protocol):
    """Tables in the order in which they were appended, such as a list."""

    def __iter__(self) -> Iterator[Tables]: ...

    def append(self, tables: Tables, /) -> None: ...


@dataclass(frozen=True)
class Face:
    """The pairs of voxels between a block and the next one along an axis that are in fragments."""

    block: int
    axis: int
    tables: Tables  # of the first block
    where: NDArray[np.bool_]
    u: Integers  # the name of the fragment on each side
    v: Integers


def names_in(block: int, labels: NDArray[Any]) -> Integers:
    """Return names for a block's fragments that no other block's have."""
    return labels.astype(np.int64) + (block << 32)


def own_names(block: int, tables: Tables, count: int) -> Integers:
    return names_in(block, np.arange(1, count + 1))


@dataclass(frozen=True)
class FragmentTables:
    """The tables of a time point's blocks."""

    grid: BlockGrid
    read: Callable[[int], Tables | None]  # None for a block outside the mask
    scratch: Scratch = Scratch(math.inf)  # noqa: RUF009 (frozen)
    # Opens what merges of these very fragments have stored so far, in this run or another. So it
    # must depend on no other setting than the fragments do.
    kept: Callable[[], Series] = list

    def of_each_block(self) -> Iterator[tuple[int, Tables]]:
        for block in range(len(self.grid)):
            if (tables := self.read(block)) is not None:
                yield block, tables

    def counters(self) -> Counter[str]:
        """Return the sums of what `Fragments.count` has recorded."""
        sums: Counter[str] = Counter()
        for _, tables in self.of_each_block():
            own = (name for name in tables if name.startswith(COUNTER))
            sums.update({name.removeprefix(COUNTER): int(tables[name]) for name in own})
        return sums

    def faces(self, block: int, tables: Tables) -> Iterator[Face]:
        """Yield the faces that a block shares with later ones."""
        counts = self.grid.counts
        for axis, stride in enumerate((counts[1] * counts[2], counts[2], 1)):
            is_last = block // stride % counts[axis] == counts[axis] - 1
            if is_last or (following := self.read(block + stride)) is None:
                continue
            here, there = tables[f"high{axis}"], following[f"low{axis}"]
            where = (here != 0) & (there != 0)
            u, v = names_in(block, here[where]), names_in(block + stride, there[where])
            yield Face(block, axis, tables, where, u, v)

    def all_faces(self) -> Iterator[Face]:
        for block, tables in self.of_each_block():
            yield from self.faces(block, tables)

    def objects(
        self,
        pairs: Iterable[Integers],
        min_size: int,
        names: Callable[[int, Tables, int], Integers] = own_names,
    ) -> Objects:
        """Make an object of each set of names that the pairs connect, if it is large enough.

        `names` names a block's fragments, given its number, its tables and their count.
        """
        joins = Joins(pairs, self.scratch)
        measured = ((b, tables, tables["measures"]) for b, tables in self.of_each_block())
        named = ((names(b, tables, len(rows)), (b, rows)) for b, tables, rows in measured)
        blocks = ((block, new, rows) for new, (block, rows) in joins.rename(named))
        return numbered(blocks, min_size, self.scratch)


def merge_touching(fragments: FragmentTables, min_size: int) -> Objects:
    """Join fragments that touch across a face between blocks."""
    pairs = (distinct_pairs(face.u, face.v) for face in fragments.all_faces())
    return fragments.objects(pairs, min_size)


def merge_named(
    fragments: FragmentTables, min_size: int, more_links: Iterable[Integers] = ()
) -> Objects:
    """Join the fragments of `Fragments.named` by their names and links, and by `more_links`."""
    links = itertools.chain((t["links"] for _, t in fragments.of_each_block()), more_links)
    return fragments.objects(links, min_size, lambda _, tables, __: tables["names"].copy())


def distinct_pairs(u: Integers, v: Integers) -> Integers:
    """Return each pair of a face once. Neighbouring voxels mostly repeat it, so few are sorted."""
    is_new = np.diff(u, prepend=-1) | np.diff(v, prepend=-1) != 0
    u, v = u[is_new], v[is_new]
    chosen = np.unique(u << 32 | v & 0xFFFFFFFF, return_index=True)[1]  # both labels, as one key
    return np.stack([u[chosen], v[chosen]], 1)
