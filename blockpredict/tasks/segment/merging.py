"""Joining the pieces of all blocks into objects, and numbering those."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from blockpredict.geometry.blocks import BlockGrid
from blockpredict.tasks.segment.merge_tree import MergeTree
from blockpredict.tasks.segment.pieces import MEASURES, ONE, OTHER, Integers, pooled

Tables = Mapping[str, NDArray[Any]]
ReadTables = Callable[[int], Tables | None]  # of a block; None if it is masked


@dataclass(frozen=True)
class Objects:
    """The objects of a volume, in the order of their labels, and which one each piece is in."""

    starts: Integers  # where each block's pieces begin in `labels`, and where the last ones end
    labels: NDArray[Any]  # 0 for a piece of an object that is too small
    measures: NDArray[np.void]


def merge_touching(grid: BlockGrid, read: ReadTables, min_size: int) -> Objects:
    """Join pieces that touch across a face between blocks."""
    starts, measures = _all_measures(grid, read)
    pairs = [_distinct(face.one, face.other) for face in _faces(grid, read, starts)]
    return _numbered(starts, measures, _groups(pairs, len(measures))[1], min_size)


def merge_by_seed(grid: BlockGrid, read: ReadTables, min_size: int) -> Objects:
    """Join pieces that have grown from one seed."""
    starts, measures = _all_measures(grid, read)
    seeds = [tables["seeds"] for tables in map(read, range(len(grid))) if tables is not None]
    return _numbered(starts, measures, np.concatenate([np.zeros(0, np.int64), *seeds]), min_size)


def cut_tree(
    grid: BlockGrid, read: ReadTables, min_size: int, tree: MergeTree, threshold: Fraction
) -> Objects:
    """Join the pieces that have merged above a threshold, in the units of the weights."""
    return _numbered(*_all_measures(grid, read), tree.roots(threshold), min_size)


def merge_fragments(grid: BlockGrid, read: ReadTables) -> MergeTree:
    """Join the pieces of each fragment, and agglomerate the fragments."""
    from blockpredict.tasks.segment.agglomeration import agglomerate  # needs numba
    from blockpredict.tasks.segment.contacts import pool

    starts = _all_measures(grid, read)[0]
    pairs, parts = [], [np.zeros((0, 5), np.int64)]
    for index in range(len(grid)):
        if (tables := read(index)) is not None:
            parts.append(tables["contacts"])
            parts[-1][:, [ONE, OTHER]] += starts[index] - 1
    for face in _faces(grid, read, starts):
        if f"joined{face.axis}" in face.tables:
            joined = face.tables[f"joined{face.axis}"][face.where]
            pairs.append(_distinct(face.one[joined], face.other[joined]))
            weights = face.tables[f"weights{face.axis}"][face.where]
            rows = [face.one, face.other, weights, np.ones_like(face.one), face.edge_numbers(grid)]
            parts.append(pool(np.stack(rows, 1, dtype=np.int64)).copy())
    count, fragments = _groups(pairs, starts[-1])
    contacts = np.concatenate(parts)
    del parts
    for column in (ONE, OTHER):
        contacts[:, column] = fragments[contacts[:, column]]
    return MergeTree(fragments, agglomerate(pool(contacts), count))


@dataclass(frozen=True)
class _Face:
    """The edges between a block and the next one along an axis that have a piece at each end."""

    block: int
    axis: int
    tables: Tables  # of the first block
    where: NDArray[np.bool_]
    one: Integers  # pieces, counted over all blocks
    other: Integers

    def edge_numbers(self, grid: BlockGrid) -> Integers:
        roi, across = grid.roi(self.block), iter(np.nonzero(self.where))
        z, y, x = (
            roi.end[d] - 1 if d == self.axis else roi.begin[d] + next(across) for d in range(3)
        )
        return np.asarray(3 * ((z * grid.shape[1] + y) * grid.shape[2] + x) + self.axis)


def _faces(grid: BlockGrid, read: ReadTables, starts: Integers) -> Iterator[_Face]:
    strides = grid.counts[1] * grid.counts[2], grid.counts[2], 1
    for block in np.flatnonzero(np.diff(starts)).tolist():
        tables = read(block)
        for axis, stride in enumerate(strides):
            is_last = block // stride % grid.counts[axis] == grid.counts[axis] - 1
            if tables is None or is_last or (following := read(block + stride)) is None:
                continue
            one, other = tables[f"high{axis}"], following[f"low{axis}"]
            where = (one != 0) & (other != 0)
            ones = one[where].astype(np.int64) + (starts[block] - 1)
            others = other[where].astype(np.int64) + (starts[block + stride] - 1)
            yield _Face(block, axis, tables, where, ones, others)


def _all_measures(grid: BlockGrid, read: ReadTables) -> tuple[Integers, NDArray[np.void]]:
    none = np.zeros(0, MEASURES)
    parts = [
        none if tables is None else tables["measures"] for tables in map(read, range(len(grid)))
    ]
    return np.cumsum([0, *map(len, parts)]), np.concatenate(parts)


def _distinct(one: Integers, other: Integers) -> Integers:
    """Return each pair once. Neighbouring voxels mostly repeat it, so few are left to sort."""
    is_new = np.diff(one, prepend=-1) | np.diff(other, prepend=-1) != 0
    return np.unique(np.stack([one[is_new], other[is_new]], 1), axis=0)


def _groups(pairs: list[Integers], pieces: int) -> tuple[int, Integers]:
    one, other = np.concatenate([np.zeros((0, 2), np.int64), *pairs]).T
    graph = coo_array((np.ones(len(one), bool), (one, other)), shape=(pieces, pieces))
    count, groups = connected_components(graph, directed=False) if pieces else (0, one)
    return int(count), groups.astype(np.int64)


def _numbered(
    starts: Integers, measures: NDArray[np.void], groups: Integers, min_size: int
) -> Objects:
    """Drop small objects, and count the others from 1 in the order of their first voxel."""
    names, groups = np.unique(groups, return_inverse=True)
    objects = pooled(measures, groups, len(names))
    kept = np.flatnonzero(objects["voxels"] >= min_size)
    kept = kept[objects["first"][kept].argsort()]
    labels = np.zeros(len(names), np.min_scalar_type(len(kept)))
    labels[kept] = np.arange(1, len(kept) + 1)
    return Objects(starts, labels[groups], objects[kept])
