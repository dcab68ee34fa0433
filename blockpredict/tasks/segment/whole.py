"""Segmenting a region that fits in memory, as a volume of one block."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.geometry.blocks import BlockGrid
from blockpredict.tasks.segment.merge_tree import MergeTree
from blockpredict.tasks.segment.merging import (
    Objects,
    ReadTables,
    cut_tree,
    merge_by_seed,
    merge_fragments,
    merge_touching,
)
from blockpredict.tasks.segment.methods import BlockInput, Method
from blockpredict.tasks.segment.pieces import Pieces
from blockpredict.tasks.segment.values import fraction


def merge_first_pieces(
    method: Method,
    grid: BlockGrid,
    read: ReadTables,
    tree_of: Callable[[BlockGrid, ReadTables], MergeTree] = merge_fragments,
) -> Objects:
    """Return the objects of `first_pieces`, which for `seeded` are the seeds."""
    settings = method.settings
    if settings.method == "agglomerate":
        threshold = 255 * fraction(settings.threshold)
        return cut_tree(grid, read, settings.min_size, tree_of(grid, read), threshold)
    return merge_touching(
        grid, read, settings.min_seed if settings.method == "seeded" else settings.min_size
    )


def relabelled(labels: NDArray[Any], objects: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Replace each piece's label by that of its object."""
    table = np.concatenate([np.zeros(1, dtype), objects.astype(dtype)])
    result = np.empty(labels.shape, dtype)
    for z, section in enumerate(labels):  # twice as fast as all at once, which leaves the cache
        result[z] = table.take(section)
    return result


def segment_whole(method: Method, given: BlockInput) -> NDArray[np.int64]:
    """Return the labels of a volume that is all in `given`."""
    grid = BlockGrid(method.shape, method.shape)

    def labels_of(pieces: Pieces, objects: Objects) -> NDArray[np.int64]:
        return relabelled(pieces.labels, objects.labels, np.int64)

    first = method.first_pieces(given)
    labels = labels_of(first, merge_first_pieces(method, grid, lambda _: first.tables))
    if method.settings.method != "seeded":
        return labels
    grown = method.grown_pieces(given, labels)
    return labels_of(grown, merge_by_seed(grid, lambda _: grown.tables, method.settings.min_size))
