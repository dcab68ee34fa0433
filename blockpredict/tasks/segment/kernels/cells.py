"""The cells of `flows` in one block, from the ends of the voxels in and around it."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import slices_of
from blockpredict.tasks.segment.block_input import BlockInput
from blockpredict.tasks.segment.fragments import Fragments, Integers, pooled, relabelled
from blockpredict.tasks.segment.kernels.cell_shapes import flow_error, holes
from blockpredict.tasks.segment.kernels.dynamics import GROWTH, SEED_RADIUS, seeds_of
from blockpredict.tasks.segment.merging import FragmentTables, Tables

Box = tuple[slice, ...]


def cells_of_block(
    given: BlockInput,
    reach: int,
    is_3d: bool,
    flows: Callable[[Box], NDArray[np.float32]],
    most_error: float,
) -> Fragments:
    """Return a block's part of each cell, named by its seed. `flows` takes a box of `given.read`.

    Each cell whose box meets the block is put together whole, so all blocks judge it alike.
    """
    assert given.fragments
    block, shape = given.block, given.fragments.grid.shape
    near = _NearCells(given.fragments, block, reach, is_3d)
    begins, ends = near.measures["begin"], near.measures["end"]
    corner = np.vstack([begins, block.begin]).min(0)
    region = Roi(corner, np.vstack([ends, block.end]).max(0) - corner)
    labels = near.labels(region)
    result = labels.copy()
    boxes, read_boxes = (_boxes(begins - at, ends - at) for at in (corner, given.read.begin))
    enclosing = []
    for label, box, read_box in zip(itertools.count(1), boxes, read_boxes):
        cell = labels[box] == label
        if most_error and flow_error(cell[0], flows(read_box)[:, 0]) > most_error:
            result[box][cell] = 0
        elif (enclosed := holes(cell, is_3d)).any():
            enclosing.append((label, box, enclosed))
    for label, box, enclosed in reversed(enclosing):  # so that the outermost has the last word
        result[box][enclosed] = label
    own = result[slices_of(block, region)]
    if given.inside is not None:
        own = own * given.inside[slices_of(block, given.read)]
    is_present = np.zeros(len(begins) + 1, bool)
    is_present[own] = True
    own = relabelled(own, is_present[1:].cumsum(), own.dtype)
    fragments = Fragments.named(own, near.seeds[is_present[1:]], block, shape)
    begins_here = _within(_places(near.measures["first"], shape), block)
    counts = {"far voxels": near.far_voxels, "far objects": (near.is_far & begins_here).sum()}
    fragments.count(**counts)
    return fragments


class _NearCells:
    """The cells whose boxes meet a block, not yet judged, in the order of their first voxels."""

    def __init__(self, ends: FragmentTables, block: Roi, reach: int, is_3d: bool) -> None:
        shape = ends.grid.shape
        # Their seeds lie within reach + GROWTH, and claim ends within GROWTH. A rival for those
        # is again that far, and whether it is a seed depends on the counts around it.
        margin = Coordinate(is_3d, 1, 1) * (reach + 3 * GROWTH + SEED_RADIUS)
        counted, moves = block.grow(margin, margin), Coordinate(is_3d, 1, 1) * reach
        self._blocks = list(_blocks_in(ends, counted.grow(moves, moves)))
        self._rows, parts, self.far_voxels = [], [], 0
        for roi, tables in self._blocks:
            names, far = tables["names"], tables["far"]
            self._rows.append(rows := _within(_places(names, shape), counted))
            parts.append((names[rows], tables["measures"][rows], far[rows]))
            self.far_voxels += int(far.sum()) if roi == block else 0
        names, measures, far = map(np.concatenate, zip(*parts, strict=True))
        names, end_of_row = np.unique(names, return_inverse=True)
        counts = np.bincount(end_of_row, measures["voxels"], len(names))
        seed_of_row = seeds_of(_places(names, shape), counts, is_3d)[end_of_row]
        seeds, cell_of_row = np.unique(seed_of_row, return_inverse=True)
        cells = pooled(measures, cell_of_row, len(seeds))
        meets = (cells["begin"] < block.end).all(1) & (cells["end"] > block.begin).all(1)
        kept = np.flatnonzero(meets & (seeds >= 0))
        kept = kept[cells["first"][kept].argsort()]
        self.measures, self.seeds = cells[kept], names[seeds[kept]]
        self.is_far = np.bincount(cell_of_row, far, len(seeds))[kept] > 0
        labels = np.zeros(len(seeds), np.min_scalar_type(len(kept)))
        labels[kept] = np.arange(1, len(kept) + 1)
        self._label_of_row = labels[cell_of_row]

    def labels(self, region: Roi) -> NDArray[np.unsignedinteger]:
        """Return the voxels of a region, with the cells counted from 1."""
        labels, first = np.zeros(region.shape, self._label_of_row.dtype), 0
        for (roi, tables), rows in zip(self._blocks, self._rows, strict=True):
            of_end, count = np.zeros(len(rows), labels.dtype), rows.sum()
            of_end[rows] = self._label_of_row[first : first + count]
            first += count
            if of_end.any() and not (part := roi.intersect(region)).empty:
                ends = tables["labels"][slices_of(part, roi)]
                labels[slices_of(part, region)] = relabelled(ends, of_end, labels.dtype)
        return labels


def _blocks_in(fragments: FragmentTables, region: Roi) -> Iterator[tuple[Roi, Tables]]:
    grid = fragments.grid
    side = Coordinate(grid.block_shape)
    cells = region.intersect(Roi((0, 0, 0), grid.shape)).snap_to_grid(side) / side
    for cell in itertools.product(*map(range, cells.begin, cells.end)):
        number = int(np.ravel_multi_index(cell, grid.counts))
        if (tables := fragments.read(number)) is not None:
            yield grid.roi(number), tables


def _places(indices: Integers, shape: tuple[int, ...]) -> Integers:
    return np.stack(np.unravel_index(indices, shape), 1)


def _within(places: Integers, roi: Roi) -> NDArray[np.bool_]:
    return np.asarray(((places >= roi.begin) & (places < roi.end)).all(1))


def _boxes(begins: Integers, ends: Integers) -> Iterator[Box]:
    for begin, end in zip(begins.tolist(), ends.tolist(), strict=True):
        yield tuple(map(slice, begin, end))
