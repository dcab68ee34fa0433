"""Numbering objects by their first voxels, and applying `min_size`, by ranges."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.ranges import Ranges, Rows, Scratch, Tape, first_of_each

# A part is what one block has of one object. Its place counts through all blocks.
_PART = np.dtype([("name", "i8"), ("first", "i8"), ("voxels", "i8"), ("place", "i8")])
_RANKED = np.dtype([("first", "i8"), ("place", "i8"), ("is_kept", "?")], align=True)
_LABELLED = np.dtype([("place", "i8"), ("label", "i8")])


@dataclass(frozen=True)
class Objects:
    """The result of a merge."""

    count: int
    # Each block that has fragments, in order, with their objects' labels. It can be read once.
    labels: Iterator[tuple[int, NDArray[Any]]]


def numbered(
    blocks: Iterable[tuple[int, Integers, Rows]], min_size: int, scratch: Scratch
) -> Objects:
    """Make an object of each name that has enough voxels.

    Each of the `blocks` is its number, the name of each fragment's object, and their measures.
    """
    by_name, sizes, owners = Ranges(_PART, "name", scratch), [], Tape(scratch)
    for block, names, measures in blocks:
        if len(names):
            parts, owner = _parts(names, measures, len(by_name))
            by_name.add(parts)
            sizes.append((block, len(parts)))
            owners.append(owner.astype(np.min_scalar_type(len(parts))))
    by_first, by_place = Ranges(_RANKED, "first", scratch), Ranges(_LABELLED, "place", scratch)
    for parts in by_name:
        starts, ranked = first_of_each(parts["name"]), np.empty(len(parts), _RANKED)
        lengths, ranked["place"] = np.diff(starts, append=len(parts)), parts["place"]
        ranked["first"] = np.minimum.reduceat(parts["first"], starts).repeat(lengths)
        ranked["is_kept"] = (np.add.reduceat(parts["voxels"], starts) >= min_size).repeat(lengths)
        by_first.add(ranked)
    count = 0
    for ranked in by_first:
        is_new = ranked["is_kept"] & (np.diff(ranked["first"], prepend=-1) != 0)
        labelled, labels = np.empty(len(ranked), _LABELLED), count + is_new.cumsum()
        labelled["place"], labelled["label"] = ranked["place"], labels * ranked["is_kept"]
        by_place.add(labelled)
        count = int(labels[-1])

    def of_each_block() -> Iterator[tuple[int, NDArray[Any]]]:
        batches, held = iter(by_place), np.zeros(0, np.min_scalar_type(count))
        for (block, size), owner in zip(sizes, owners, strict=True):
            while len(held) < size:
                held = np.concatenate([held, next(batches)["label"].astype(held.dtype)])
            yield block, held[owner]
            held = held[size:]

    return Objects(count, of_each_block())


def _parts(names: Integers, measures: Rows, first_place: int) -> tuple[Rows, NDArray[np.intp]]:
    """Pool a block's fragments by their names. Also return the part that each is in."""
    distinct, owner = np.unique(names, return_inverse=True)
    first, voxels = np.full(len(distinct), np.iinfo(np.int64).max), np.zeros_like(distinct)
    np.minimum.at(first, owner, measures["first"].copy())  # `at` is fast only without gaps
    np.add.at(voxels, owner, measures["voxels"].copy())
    places = np.arange(first_place, first_place + len(distinct))
    return np.stack([distinct, first, voxels, places], 1).view(_PART).ravel(), owner
