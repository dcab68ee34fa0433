"""Measuring objects from their runs along x, which are far fewer than their voxels.

A part is what one block holds of an object, in one region of each atlas. Indices count from the
output's corner.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import slices_of
from blockpredict.plans import Floats
from blockpredict.tasks.segment.ranges import Rows, first_of_each
from blockpredict.volumes.measured import Sampled

Integers = NDArray[np.int64]
# `deviations` is the sum of squares about the mean: a sum of plain squares would cancel.
_MOMENTS = np.dtype([(name, "f8") for name in ("count", "sum", "deviations", "min", "max")])


def part_dtype(images: Sequence[int], atlases: Sequence[np.dtype[Any]]) -> np.dtype[np.void]:
    """`images` has the number of channels of each. Pooled parts have the same fields."""
    return np.dtype(
        [
            ("id", "u8"),
            ("voxels", "i8"),
            ("sums", "i8", 3),
            ("distance", "f8"),  # of the point from the centroid, on a scale of the object's own
            *((name, "i4", 3) for name in ("begin", "end", "point")),
            *((name, "i4") for name in ("block", "first_run", "runs")),
            *((f"image{n}", _MOMENTS, (channels,)) for n, channels in enumerate(images)),
            *((f"atlas{n}", "u8" if own == "u8" else "i8") for n, own in enumerate(atlases)),
            *((f"shared{n}", "i8") for n in range(len(atlases))),
        ]
    )


class Runs(NamedTuple):
    """Runs of voxels in a block, part after part."""

    starts: NDArray[np.int32]  # in the flattened block
    lengths: NDArray[np.int32]

    def corners(self, block: Roi) -> Integers:
        """Return the rows z, y and x of their first voxels."""
        row = self.starts // block.shape[2]
        z = row // block.shape[1]
        within = z, row - z * block.shape[1], self.starts - row * block.shape[2]
        return np.array(within, np.int64) + np.reshape(block.begin, (3, 1))

    def of(self, parts: Rows) -> "Runs":
        chosen = _counted_from(parts["first_run"], parts["runs"])
        return Runs(self.starts[chosen], self.lengths[chosen])


def measure(
    labels: Iterable[tuple[Roi, NDArray[Any]]],
    block: Roi,
    voxel_size: Floats,
    images: Sequence[Sampled],
    atlases: Sequence[NDArray[Any]],
) -> tuple[Rows, Runs]:
    """Return the parts of a block, and their runs. Its labels come in pieces of c, z, y, x."""
    covers = [each.is_covered for each in images if each.is_covered is not None]
    others = [*atlases, *covers]
    found = (_runs(piece, block, values[0], others) for piece, values in labels)
    starts, lengths, ids = map(np.concatenate, zip(*found, strict=True))
    keys = [_narrowed(key) for key in (ids, *(each.take(starts) for each in others))]
    # Values must be added in one order, whatever the pieces.
    order = np.lexsort([*[starts] * bool(images), *keys[::-1]])
    runs = Runs(starts[order], lengths[order])
    firsts = np.flatnonzero(_changes([key[order] for key in keys]))
    dtype = part_dtype([len(each.values) for each in images], [each.dtype for each in atlases])
    parts, corners, lengths = np.zeros(len(firsts), dtype), runs.corners(block), runs.lengths
    if not len(parts):
        return parts, runs
    one_voxel, (z, y, x) = runs.starts[firsts], corners
    parts["id"], parts["voxels"] = ids[order[firsts]], np.add.reduceat(lengths, firsts)
    parts["first_run"], parts["runs"] = firsts, np.diff(firsts, append=len(lengths))
    for axis, (low, high) in enumerate([(z, z), (y, y), (x, x + (lengths - 1))]):
        parts["sums"][:, axis] = np.add.reduceat((low + high) * lengths, firsts) // 2
        parts["begin"][:, axis] = np.minimum.reduceat(low, firsts)
        parts["end"][:, axis] = np.maximum.reduceat(high, firsts) + 1
    find_points(parts, corners, lengths, voxel_size)
    for n, atlas in enumerate(atlases):
        parts[f"atlas{n}"], parts[f"shared{n}"] = atlas.take(one_voxel), parts["voxels"]
    voxels = _counted_from(runs.starts, lengths) if images else one_voxel
    for n, (values, is_covered) in enumerate(images):
        for channel, own in enumerate(values):
            parts[f"image{n}"][:, channel] = _moments(own.take(voxels), parts["voxels"])
        if is_covered is not None:
            parts[f"image{n}"][~is_covered.take(one_voxel)] = (0, 0, 0, np.inf, -np.inf)
    return parts, runs


def _runs(
    piece: Roi, block: Roi, labels: NDArray[Any], others: Sequence[NDArray[Any]]
) -> tuple[NDArray[Any], ...]:
    """Return the starts, lengths and ids of a piece's runs. A run ends where any volume changes."""
    flat, (_, rows, width) = labels.ravel(), piece.shape
    is_start = _changes([flat, *(each[slices_of(piece, block)].ravel() for each in others)])
    is_start[::width] = True
    every = np.flatnonzero(is_start).astype(np.int32)
    kept = np.flatnonzero((ids := flat.take(every)) != 0)
    starts, lengths = every[kept], np.diff(every, append=np.int32(flat.size))[kept]
    # Count from the block's corner, and in its longer rows and sections.
    row, (_, all_rows, all_width) = starts // width, block.shape
    starts += row * (all_width - width) + row // rows * ((all_rows - rows) * all_width)
    starts += int(np.ravel_multi_index(piece.begin - block.begin, block.shape))
    return starts, lengths, ids[kept]


def _changes(keys: Sequence[NDArray[Any]]) -> NDArray[np.bool_]:
    differs = np.ones(len(keys[0]), bool)
    np.not_equal(keys[0][1:], keys[0][:-1], out=differs[1:])
    for key in keys[1:]:
        differs[1:] |= key[1:] != key[:-1]
    return differs


def _narrowed(keys: NDArray[Any]) -> NDArray[Any]:
    """Return keys of the same order in 16 bits if they fit, which numpy sorts in linear time."""
    if keys.itemsize <= 2 or not len(keys) or int(keys.max()) - int(keys.min()) >= 2**16:
        return keys
    return np.asarray(keys - keys.min(), np.uint16)


def _counted_from(starts: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return ranges of integers, one after another."""
    numbers = np.repeat(starts - (lengths.cumsum(dtype=np.int32) - lengths), lengths)
    numbers += np.arange(len(numbers), dtype=np.int32)
    return numbers


def _moments(values: NDArray[Any], counts: Integers) -> Rows:
    moments, firsts = np.empty(len(counts), _MOMENTS), counts.cumsum() - counts
    moments["count"], moments["sum"] = counts, np.add.reduceat(values, firsts, dtype=np.float64)
    moments["min"], moments["max"] = (f.reduceat(values, firsts) for f in (np.minimum, np.maximum))
    gaps = np.repeat(moments["sum"] / counts, counts)
    gaps -= values
    moments["deviations"] = np.add.reduceat(np.square(gaps, out=gaps), firsts)
    return moments


def searches(parts: Rows, voxel_size: Floats) -> Rows:
    """Pool sorted parts, and return an object's row for each part that may hold its point."""
    firsts = first_of_each(parts["id"])
    owners = np.repeat(np.arange(len(firsts)), _counts(firsts, parts))
    with np.errstate(invalid="ignore", over="ignore"):  # an image may hold infinity
        rows = _pooled(parts, firsts, owners).take(owners)
    for name in ("block", "first_run", "runs"):
        rows[name] = parts[name]
    voxels, sums = rows["voxels"], rows["sums"].T
    in_box = _middle(voxels, sums).clip(parts["begin"].T, parts["end"].T - 1)
    least, known = (
        _distances(each, voxels, sums, voxel_size) for each in (in_box, parts["point"].T)
    )
    return rows.compress(least <= np.minimum.reduceat(known, firsts)[owners])


def _pooled(parts: Rows, firsts: NDArray[np.intp], owners: Integers) -> Rows:
    objects = parts.take(firsts)
    sums = {"voxels": np.add, "sums": np.add, "begin": np.minimum, "end": np.maximum}
    for name in parts.dtype.names or ():
        if name in sums:
            objects[name] = sums[name].reduceat(parts[name], firsts)
        elif name.startswith("image"):
            _pool_moments(parts[name], objects[name], firsts, owners)
        elif name.startswith("atlas"):
            order = np.lexsort((parts[name], owners))
            pairs = np.flatnonzero(_changes([owners, parts[name][order]]))
            shared = np.add.reduceat(parts["voxels"][order], pairs)
            best = _first_least(-shared, first_of_each(owners[pairs]))
            objects[name] = parts[name][order[pairs[best]]]
            objects[name.replace("atlas", "shared")] = shared[best]
    return objects


def _pool_moments(parts: Rows, into: Rows, firsts: NDArray[np.intp], owners: Integers) -> None:
    for name, pool in [
        ("count", np.add),
        ("sum", np.add),
        ("min", np.minimum),
        ("max", np.maximum),
    ]:
        into[name] = pool.reduceat(parts[name], firsts)
    own, whole = (each["sum"] / np.maximum(each["count"], 1) for each in (parts, into))
    between = parts["count"] * np.square(own - whole[owners])
    into["deviations"] = np.add.reduceat(parts["deviations"] + between, firsts)


def find_points(rows: Rows, corners: Integers, lengths: NDArray[Any], voxel_size: Floats) -> None:
    """Set each row's `point` to the voxel of its runs that is nearest to its centroid."""
    counts, voxels, sums = rows["runs"], rows["voxels"], rows["sums"].T
    middle = np.repeat(_middle(voxels, sums[2]), counts)
    points = np.array([*corners[:2], middle.clip(corners[2], corners[2] + lengths - 1)])
    distances = _distances(points, voxels.repeat(counts), sums.repeat(counts, 1), voxel_size)
    best = _nearest(distances, points, middle, counts.cumsum() - counts)
    rows["point"], rows["distance"] = points[:, best].T, distances[best]


def with_best_point(rows: Rows) -> Rows:
    """Keep one of the sorted rows of each id, which differ only in their points."""
    middle = _middle(rows["voxels"], rows["sums"][:, 2])
    return rows.take(_nearest(rows["distance"], rows["point"].T, middle, first_of_each(rows["id"])))


def _middle(voxels: Integers, sums: Integers) -> Integers:
    """Round centroids to the nearest index, and a half down."""
    return (2 * sums + voxels - 1) // (2 * voxels)


def _distances(points: Integers, voxels: Integers, sums: Integers, size: Floats) -> NDArray[Any]:
    """Return squared distances from centroids, times `voxels` squared so that ties stay ties."""
    z, y, x = (np.square((points[axis] * voxels - sums[axis]) * size[axis]) for axis in range(3))
    return np.asarray(z + y + x)


def _nearest(
    distances: NDArray[Any], points: Integers, middle: Integers, firsts: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return the best point of each group: of equally near ones, the first in C order."""
    counts = _counts(firsts, distances)
    near = np.flatnonzero(distances == np.repeat(np.minimum.reduceat(distances, firsts), counts))
    (z, y, x), groups = points[:, near], firsts.searchsorted(near, "right")
    # Rounding may tie two voxels of a run. The nearer must win also where a block cuts that run.
    order = np.lexsort((x, abs(x - middle[near]), y, z, groups))
    return near[order[first_of_each(groups)]]


def _first_least(values: NDArray[Any], firsts: NDArray[np.intp]) -> NDArray[np.intp]:
    least = np.repeat(np.minimum.reduceat(values, firsts), _counts(firsts, values))
    found = np.flatnonzero(values == least)
    return found[found.searchsorted(firsts)]


def _counts(firsts: NDArray[np.intp], rows: NDArray[Any]) -> NDArray[np.intp]:
    return np.diff(firsts, append=len(rows))
