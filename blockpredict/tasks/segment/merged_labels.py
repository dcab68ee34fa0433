"""The file of a merge, and reading from it the labels of the voxels."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import BlockGrid, slices_of
from blockpredict.tasks.segment.block_files import BlockFiles, MergeFiles, StoredTables
from blockpredict.tasks.segment.fragments import Integers, relabelled
from blockpredict.tasks.segment.numbering import Objects

_LABELS_IN_A_PAGE = 2**19
_PAGES_HELD = 9  # a block and those around it lie in nine rows


class MergedLabels:
    """The labels of one time point. `Merge.labels` makes one.

    A stage that reads them needs the merge, and the blocks of its cut under what it reads.
    """

    def __init__(self, grid: BlockGrid, cut: BlockFiles, merge: MergeFiles, time: int) -> None:
        self._files, self._grid, self._first = cut, grid, time * grid.per_time
        objects = StoredTables(merge.file(time))
        self._starts, self._pages = objects["starts"], objects.get("pages", np.zeros(1, int))
        self._page = functools.lru_cache(_PAGES_HELD)(lambda page: objects[_page_name(page)])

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

    def at(self, number: int, places: Integers) -> NDArray[Any]:
        """Return the labels of some voxels of fragments, given their places within a block."""
        return np.asarray(self._objects(number)[self._fragments(number).take(places) - 1])

    def _of_block(self, number: int, part: Roi, dtype: Any) -> NDArray[Any]:
        if self._starts[number] == self._starts[number + 1]:  # no fragments, as in a masked block
            return np.zeros(part.shape, dtype)
        labels = self._fragments(number)[slices_of(part, self._grid.roi(number))]
        return relabelled(labels, self._objects(number), dtype)

    def _fragments(self, number: int) -> NDArray[Any]:
        return StoredTables(self._files.file(self._first + number))["labels"]

    def _objects(self, number: int) -> NDArray[Any]:
        page = int(self._pages.searchsorted(self._starts[number], "right")) - 1
        begin, end = self._starts[number : number + 2] - self._pages[page]
        return self._page(page)[begin:end]


def in_pages(objects: Objects, blocks: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the tables of a merge's file: each fragment's label, in pages of whole blocks.

    `starts` and `pages` have the place of the first fragment of each block, and of each page.
    """
    counts, pages, held, total = np.zeros(blocks + 1, np.int64), [0], [], 0
    for block, labels in objects.labels:
        held.append(labels)
        counts[block + 1], total = len(labels), total + len(labels)
        if total - pages[-1] >= _LABELS_IN_A_PAGE:
            yield _page_name(len(pages) - 1), np.concatenate(held)
            held, pages = [], [*pages, total]
    if held:
        yield _page_name(len(pages) - 1), np.concatenate(held)
    yield from (("starts", counts.cumsum()), ("pages", np.array(pages)))


def _page_name(page: int) -> str:
    return f"labels{page or ''}"
