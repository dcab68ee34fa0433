"""The fragments that one block is cut into, and what the merge needs to know of them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

Labels = NDArray[np.integer[Any]]  # z, y, x; 0 is background
Integers = NDArray[np.int64]

# Coordinates and indices are of the whole volume. `first` is the smallest index in C order.
MEASURES = np.dtype([("first", "i8"), ("voxels", "i8"), ("begin", "i8", 3), ("end", "i8", 3)])
_SIZES = np.dtype([("first", "i8"), ("voxels", "i8")])  # all that a merge needs of them
_POOLING: dict[str, np.ufunc] = {
    "first": np.minimum,
    "voxels": np.add,
    "begin": np.minimum,
    "end": np.maximum,
}
COUNTER = "counter "  # begins the name of a counter's table


@dataclass
class Fragments:
    """A block's labels, which count from 1, with named tables about them.

    `measures` has a row for each fragment. `lowN` and `highN` are the labels on the two faces along
    axis N. A method adds what it needs.
    """

    labels: Labels
    tables: dict[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, labels: Labels, count: int, roi: Roi, volume_shape: tuple[int, ...]) -> "Fragments":
        labels = labels.astype(np.min_scalar_type(count), copy=False)
        tables: dict[str, Any] = {"measures": _measure(labels, count, roi, volume_shape, _SIZES)}
        for axis in range(3):
            tables[f"low{axis}"], tables[f"high{axis}"] = (
                labels.take(0, axis),
                labels.take(-1, axis),
            )
        return cls(labels, tables)

    @classmethod
    def named(
        cls,
        labels: Labels,
        names: Integers,
        roi: Roi,
        volume_shape: tuple[int, ...],
        links: Integers | None = None,
    ) -> "Fragments":
        """Return fragments that are joined by their names, and not because they touch.

        Label n has the name `names[n - 1]`, which may be any int64, and has at least one voxel.
        Equal names, in any blocks, are one object. So are the two names in a row of `links`,
        whichever blocks have them, if any does. A fragment need not be connected.
        """
        labels = labels.astype(np.min_scalar_type(len(names)), copy=False)
        tables: dict[str, Any] = {
            "measures": _measure(labels, len(names), roi, volume_shape, MEASURES),
            "names": np.asarray(names, np.int64),
            "links": np.asarray(() if links is None else links, np.int64).reshape(-1, 2),
        }
        return cls(labels, tables)

    @classmethod
    def of_names(cls, names: Integers, roi: Roi, volume_shape: tuple[int, ...]) -> "Fragments":
        """Return the same, given a positive name for each voxel, or 0 for background."""
        # Only where a value differs from the one before, which spares sorting every voxel.
        flat = names.ravel()
        found = np.union1d(0, np.append(flat[0], flat[1:][flat[1:] != flat[:-1]]))
        return cls.named(found.searchsorted(names), found[1:], roi, volume_shape)

    def count(self, **counters: int) -> None:
        """Record what was counted in the block. `Method.report` is given the sums of all blocks."""
        self.tables |= {COUNTER + name: np.array(n, np.int64) for name, n in counters.items()}

    @classmethod
    def connected(
        cls, chosen: NDArray[np.bool_], roi: Roi, volume_shape: tuple[int, ...]
    ) -> "Fragments":
        """Return the connected components of a block's chosen voxels."""
        from scipy import ndimage  # slow to import

        labels, count = ndimage.label(chosen)
        return cls.of(labels, count, roi, volume_shape)


def relabelled(labels: NDArray[Any], objects: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """Replace each fragment's label by that of its object."""
    table = np.concatenate([np.zeros(1, dtype), objects.astype(dtype)])
    result = np.empty(labels.shape, dtype)
    for z, section in enumerate(labels):  # twice as fast as all at once, which leaves the cache
        result[z] = table.take(section)
    return result


def pooled(measures: NDArray[np.void], groups: NDArray[Any], count: int) -> NDArray[np.void]:
    """Return the measures of `count` groups, given the group of each row."""
    result = np.zeros(count, measures.dtype)
    for name in measures.dtype.names or ():
        combine = _POOLING[name]
        # Column by column, since `at` is fast only for contiguous vectors.
        source, target = (
            each[name].reshape(len(each), MEASURES[name].itemsize // 8)
            for each in (measures, result)
        )
        for column in range(source.shape[1]):
            values = np.full(count, np.iinfo(np.int64).max if combine is np.minimum else 0)
            combine.at(values, groups, np.ascontiguousarray(source[:, column]))
            target[:, column] = values
    return result


def _measure(
    labels: Labels, count: int, roi: Roi, volume_shape: tuple[int, ...], dtype: np.dtype[np.void]
) -> NDArray[np.void]:
    """Measure fragments from their runs along x, which are far fewer than their voxels."""
    parts, groups = [], []
    step = max(1, 2**20 // labels[0].size)  # sections at a time, to bound the memory for runs
    for z in range(0, len(labels), step):
        runs, owners = _runs(labels[z : z + step], roi.begin[0] + z, roi, volume_shape, dtype)
        present, compact = (
            np.unique(owners, return_inverse=True)
            if count > len(owners)
            else (np.arange(count), owners)
        )
        parts.append(pooled(runs, compact, len(present)))
        groups.append(present)
    return pooled(np.concatenate(parts), np.concatenate(groups), count)


def _runs(
    labels: Labels, first_z: int, roi: Roi, volume_shape: tuple[int, ...], dtype: np.dtype[np.void]
) -> tuple[NDArray[np.void], Integers]:
    flat = labels.ravel()
    is_start = np.empty(flat.size, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:])
    is_start[:: labels.shape[2]] = True
    starts = np.flatnonzero(is_start)
    lengths, owners = np.diff(starts, append=flat.size), flat[starts].astype(np.int64)
    starts, lengths, owners = (each[owners > 0] for each in (starts, lengths, owners))
    z, y, x = np.unravel_index(starts, labels.shape)
    z, y, x = z + first_z, y + roi.begin[1], x + roi.begin[2]
    runs = np.empty(len(starts), dtype)
    runs["first"], runs["voxels"] = (z * volume_shape[1] + y) * volume_shape[2] + x, lengths
    if dtype == _SIZES:
        return runs, owners - 1
    runs["begin"], runs["end"] = np.stack([z, y, x], 1), np.stack([z + 1, y + 1, x + lengths], 1)
    return runs, owners - 1
