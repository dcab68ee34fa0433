"""The merges of an agglomeration, from which the objects of any threshold above its floor follow.

A merge is the contact across which two objects merged. None ranks before a merge that made one of
its objects, since a pooled contact never ranks before the best of its parts. So the merges of a
threshold are those whose mean is above it, whatever order they were found in.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from blockpredict.geometry.blocks import BlockGrid
from blockpredict.tasks.segment.contacts import NO_CONTACTS, NUMBER, U, V, above, rank_of_mean
from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.joins import Joins
from blockpredict.tasks.segment.merging import (
    Face,
    FragmentTables,
    Series,
    Tables,
    distinct_pairs,
    names_in,
)
from blockpredict.tasks.segment.numbering import Objects

_MERGES_IN_A_FILE = 2**17


def basin_pairs(fragments: FragmentTables) -> Iterator[Integers]:
    """Yield the pairs of fragments that are one basin."""
    for face in fragments.all_faces():
        if f"joined{face.axis}" in face.tables:
            joined = face.tables[f"joined{face.axis}"][face.where]
            yield distinct_pairs(face.u[joined], face.v[joined])


@dataclass(frozen=True)
class MergeTree:
    """The merges within blocks, which are in their tables, and the later ones."""

    fragments: FragmentTables
    later: Series  # each has `merges`, and one that ended an agglomeration has its `floor`

    @classmethod
    def reaching(
        cls, threshold: Fraction, floor: Fraction, fragments: FragmentTables
    ) -> "MergeTree":
        """Return the stored tree, which first grows to the floor if it ends above the threshold."""
        tree = cls(fragments, fragments.kept())
        floors = (Fraction(*each["floor"].tolist()) for each in tree.later if "floor" in each)
        if min(floors, default=256) > Fraction(*rank_of_mean(threshold)[:2]):
            tree.grow(floor)
        return tree

    def grow(self, floor: Fraction) -> None:
        """Go on from the stored merges, and store those of each band."""
        from blockpredict.tasks.segment.kernels.groups import renumber, with_names
        from blockpredict.tasks.segment.methods.agglomerate.bands import merge_in_bands

        scratch, bar = self.fragments.scratch, rank_of_mean(floor)
        stored = (above(each["merges"], floor)[:, : V + 1] for each in self.later)
        joins = Joins(itertools.chain(basin_pairs(self.fragments), stored), scratch)
        renamed = joins.rename((renumber(rows), rows) for rows in self._contacts(floor))
        del joins  # so that its memory is free once the contacts are read
        for merges in merge_in_bands(itertools.starmap(with_names, renamed), bar, scratch):
            for start in range(0, len(merges), _MERGES_IN_A_FILE):
                self.later.append({"merges": merges[start : start + _MERGES_IN_A_FILE]})
        self.later.append({"merges": NO_CONTACTS, "floor": np.array(bar[:2])})

    def objects(self, threshold: Fraction, min_size: int) -> Objects:
        def names(block: int, tables: Tables, count: int) -> Integers:
            merges, roots = above(_own_merges(tables), threshold), np.arange(count + 1)
            roots[merges[:, U]] = merges[:, V]
            while not np.array_equal(higher := roots[roots], roots):
                roots = higher
            return names_in(block, roots[1:])

        later = (above(each["merges"], threshold)[:, : V + 1] for each in self.later)
        pairs = itertools.chain(basin_pairs(self.fragments), later)
        return self.fragments.objects(pairs, min_size, names)

    def merges(self, threshold: Fraction) -> Iterator[Integers]:
        """Yield all merges above a threshold, in no order. Their ends are not comparable."""
        own = (_own_merges(tables) for _, tables in self.fragments.of_each_block())
        for merges in itertools.chain(own, (each["merges"] for each in self.later)):
            yield above(merges, threshold)

    def _contacts(self, floor: Fraction) -> Iterator[Integers]:
        """Yield the contacts that the blocks have left, and those between blocks."""
        from blockpredict.tasks.segment.kernels.region_graph import pool

        for block, tables in self.fragments.of_each_block():
            own = open_contacts(tables, floor)
            own[:, : V + 1] = names_in(block, own[:, : V + 1])
            yield own
            for face in self.fragments.faces(block, tables):
                if f"weights{face.axis}" in tables:
                    weights = tables[f"weights{face.axis}"][face.where]
                    columns = face.u, face.v, weights, np.ones_like(face.u)
                    rows = np.empty((len(weights), 5), np.int64)
                    rows[:, :NUMBER] = np.stack(columns, 1)
                    rows[:, NUMBER] = _numbers(face, self.fragments.grid)
                    yield pool(rows).copy()


def open_contacts(tables: Tables, floor: Fraction) -> Integers:
    """Return the contacts that a block has left, less those of objects that are finished.

    An object is finished if it is on no face, and has no contact above the floor.
    """
    contacts = tables["contacts"]
    faces = [tables[f"{side}{axis}"] for side in ("low", "high") for axis in range(3)]
    is_open = np.zeros(
        1 + max(each.max(initial=0).item() for each in [contacts[:, : V + 1], *faces]), bool
    )
    for labels in [above(contacts, floor)[:, : V + 1], *faces]:
        is_open[labels] = True
    return contacts.compress(is_open[contacts[:, U]] & is_open[contacts[:, V]], 0)


def _own_merges(tables: Tables) -> Integers:
    """Return a block's merges, in each of which U has become part of V. It need not have any."""
    return tables.get("merges", NO_CONTACTS)


def _numbers(face: Face, grid: BlockGrid) -> Integers:
    """Return the number of each affinity across a face, by which ties are broken."""
    roi, across = grid.roi(face.block), iter(np.nonzero(face.where))
    z, y, x = (roi.end[d] - 1 if d == face.axis else roi.begin[d] + next(across) for d in range(3))
    return np.asarray(3 * ((z * grid.shape[1] + y) * grid.shape[2] + x) + face.axis)
