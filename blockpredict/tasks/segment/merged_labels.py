"""Reading the labels that a merge has given to the voxels, before any are written."""

import itertools
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import BlockGrid, slices_of
from blockpredict.tasks.segment.block_files import BlockFiles, MergeFiles, StoredTables
from blockpredict.tasks.segment.fragments import relabelled


class MergedLabels:
    """The labels of one time point. `Merge.labels` makes one.

    A stage that reads them needs the merge, and the blocks of its cut under what it reads.
    """

    def __init__(self, grid: BlockGrid, cut: BlockFiles, merge: MergeFiles, time: int) -> None:
        self._files, self._grid, self._first = cut, grid, time * grid.per_time
        objects = StoredTables(merge.file(time))
        self._starts, self._objects = objects["starts"], objects["labels"]

    def within(self, roi: Roi, dtype: Any) -> NDArray[Any]:
        """Return the labels of a region within the volume."""
        side = Coordinate(self._grid.block_shape)
        cells = roi.snap_to_grid(side) / side
        numbers = [
            int(np.ravel_multi_index(cell, self._grid.counts))
            for cell in itertools.product(*map(range, cells.begin, cells.end))
        ]
        if len(numbers) == 1:  # spares a copy
            return self._of_block(numbers[0], roi, dtype)
        labels = np.empty(roi.shape, dtype)
        for number in numbers:
            part = self._grid.roi(number).intersect(roi)
            labels[slices_of(part, roi)] = self._of_block(number, part, dtype)
        return labels

    def _of_block(self, number: int, part: Roi, dtype: Any) -> NDArray[Any]:
        begin, end = self._starts[number : number + 2]
        if begin == end:  # no fragments, as in a masked block
            return np.zeros(part.shape, dtype)
        labels = StoredTables(self._files.file(self._first + number))["labels"]
        within_block = slices_of(part, self._grid.roi(number))
        return relabelled(labels[within_block], self._objects[begin:end], dtype)
