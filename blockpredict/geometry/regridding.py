"""The arithmetic of bringing voxels from one grid to another, axis by axis.

A new voxel is computed from its own index alone, so it has the same bits in any region.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from funlib.geometry import Roi

# A cubic spline's weights fall by this factor with each voxel, to 2e-6 at the radius.
_POLE = math.sqrt(3) - 2
_CUBIC_RADIUS = 10


@dataclass(frozen=True)
class AxisMap:
    """Where new voxels lie along one axis of `length` old ones.

    New voxel i begins at `start + i * ratio`, in old voxels. With an `order`, it is the value at
    its centre of a spline through the old ones, as in scipy's `zoom` with the mode "nearest".
    """

    ratio: Fraction
    start: Fraction
    length: int
    order: int | None = None  # 0, 1 or 3

    @property
    def reach(self) -> Fraction:
        """How far beyond its own edges an old voxel has an effect, in old voxels."""
        if self.copies or (self.order is None and self.ratio > 1):
            return Fraction(0)
        return Fraction(1, 2) + (_CUBIC_RADIUS - 1) * (self.order == 3)

    @property
    def copies(self) -> bool:
        """Whether each new voxel is an old one."""
        return self.ratio == 1 and self.start.denominator == 1

    def covering(self, begin: Fraction | int, end: Fraction | int) -> tuple[int, int]:
        """Return the begin and end of the new voxels that cover a range of old ones."""
        low, high = ((position - self.start) / self.ratio for position in (begin, end))
        return math.floor(low), math.ceil(high)

    def source(self, begin: int, end: int) -> tuple[int, int]:
        """Return the begin and end of the old voxels that a range of new ones is made of."""
        first, last = (self.taps(index, index + 1, False)[0] for index in (begin, end - 1))
        return int(first.min()), int(last.max()) + 1

    def most_sources(self, count: int) -> int:
        """Return the most old voxels that so many new ones in a row are made of."""
        more = 2 * _CUBIC_RADIUS if self.order == 3 else 2
        return count if self.copies else min(self.length, math.ceil(count * self.ratio) + more)

    def taps(self, begin: int, end: int, nearest: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the old voxels that make each new one, and their weights, both as (tap, voxel)."""
        # Positions are whole numbers of any size, in parts of an old voxel.
        parts = 2 * math.lcm(self.ratio.denominator, self.start.denominator)
        width = int(self.ratio * parts)
        low = np.array(range(begin, end), object) * width + int(self.start * parts)
        centre = low + width // 2
        if self.order == 0 and self.start == 0:
            # In floats, as nnU-Net has it: their rounding decides a centre that is on an edge.
            places = float(self.ratio) * (np.arange(begin, end) + 0.5) - 0.5
            indices, weights = np.floor(places + 0.5)[None], np.ones((1, end - begin))
        elif nearest or self.copies or self.order == 0:
            indices, weights = (centre // parts)[None], np.ones((1, end - begin))
        elif self.order == 3:
            between = centre - parts // 2
            steps = np.arange(1 - _CUBIC_RADIUS, 1 + _CUBIC_RADIUS)[:, None]
            indices = between // parts + steps
            weights = _cubic_weights((between % parts / parts).astype(float) - steps)
        elif self.ratio <= 1 or self.order == 1:
            between = np.clip(centre - parts // 2, 0, (self.length - 1) * parts)
            indices = between // parts + np.array([[0], [1]], object)
            weights = np.stack([parts - between % parts, between % parts])
        else:
            # A voxel that lies wholly outside holds the value at the edge.
            high = np.clip(low + width, 1, self.length * parts)
            low = np.clip(low, 0, self.length * parts - 1)
            indices = low // parts + np.array(range(math.ceil(self.ratio) + 1), object)[:, None]
            overlap = np.minimum(high, (indices + 1) * parts) - np.maximum(low, indices * parts)
            weights = np.maximum(overlap, 0)
        shares = (weights / weights.sum(0)).astype(float)
        # An unused tap repeats the first, so that a NaN beside it does not spread.
        indices = np.where(shares != 0, indices, indices[0]).astype(int).clip(0, self.length - 1)
        used = shares.any(1)
        return indices[used], shares[used]


def _cubic_weights(distances: np.ndarray) -> np.ndarray:
    """Return the cubic spline that is 1 at distance 0, and 0 at every other whole one."""
    total = np.zeros_like(distances)
    for step in range(-1, 3):
        knots = np.floor(distances) + step
        apart = np.abs(distances - knots)
        basis = ((2 - apart) ** 3 - 4 * (1 - apart).clip(0) ** 3) / 6
        total += math.sqrt(3) * _POLE ** np.abs(knots).astype(int) * basis
    return total


def covering(maps: Sequence[AxisMap], old: Roi) -> Roi:
    """Return the new voxels that cover a region of old ones. They may reach outside the grid."""
    return _roi([m.covering(b, e) for m, b, e in zip(maps, old.begin, old.end, strict=True)])


def source_of(maps: Sequence[AxisMap], new: Roi) -> Roi:
    """Return the old voxels that a region of new ones is made of."""
    return _roi([m.source(b, e) for m, b, e in zip(maps, new.begin, new.end, strict=True)])


def affected_by(maps: Sequence[AxisMap], old: Roi) -> Roi:
    """Return the new voxels that may change with a region of old ones."""
    rows = zip(maps, old.begin, old.end, strict=True)
    return _roi([m.covering(b - m.reach, e + m.reach) for m, b, e in rows])


class Regridding:
    """Computes one region of the new grid from `source`, the old voxels that it needs.

    Shrinking is the mean of what a voxel covers, weighted by overlap. Enlarging is linear between
    centres, and holds the edge values. `nearest` takes the old voxel under each new centre.
    """

    def __init__(self, maps: Sequence[AxisMap], roi: Roi, nearest: bool = False) -> None:
        rows = zip(maps, roi.begin, roi.end, strict=True)
        self._taps = [m.taps(begin, end, nearest) for m, begin, end in rows]
        self._maps, self._nearest = maps, nearest
        self.source = _roi([(indices.min(), indices.max() + 1) for indices, _ in self._taps])

    def apply(self, voxels: np.ndarray) -> np.ndarray:
        """Turn the c, z, y, x values in `source` into those of the region."""
        dtype = voxels.dtype if self._nearest else np.result_type(voxels.dtype, np.float32)
        for axis, indices, weights in self.steps():
            if len(indices) == 1:
                voxels = voxels.take(indices[0], axis)
                continue
            shares = weights.astype(dtype)
            total = voxels.take(indices[0], axis) * shares[0]
            for picked, share in zip(indices[1:], shares[1:], strict=True):
                total += voxels.take(picked, axis) * share
            voxels = total
        return np.ascontiguousarray(voxels, dtype)

    def steps(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each axis of a c, z, y, x array that changes, with its taps' indices and weights.

        Indices count from the corner of `source`. A tap's weights broadcast against the array.
        """
        # Picking along x is slowest, so it is done while the array is at its smallest.
        shrinking = [axis for axis in (0, 1, 2) if self._maps[axis].ratio > 1]
        for axis in [*shrinking, *(axis for axis in (2, 1, 0) if axis not in shrinking)]:
            indices, weights = self._taps[axis]
            if not (self._maps[axis].copies and indices.shape[1] == self.source.shape[axis]):
                shares = weights.reshape(*weights.shape, *(1,) * (2 - axis))
                yield axis + 1, indices - self.source.begin[axis], shares

    def used_by(self, wanted: np.ndarray) -> np.ndarray:
        """Return which voxels of `source` the flagged z, y, x voxels of the region are made of."""
        for axis, (indices, _) in enumerate(self._taps):
            old = np.arange(self.source.begin[axis], self.source.end[axis])
            first = np.searchsorted(indices.max(0), old)
            last = np.searchsorted(indices.min(0), old, "right") - 1
            used = wanted.take(first, axis)
            for more in range(1, (last - first).max() + 1):
                used |= wanted.take(np.minimum(first + more, last), axis)
            wanted = used
        return wanted


def _roi(ranges: Sequence[tuple[int, int]]) -> Roi:
    return Roi([begin for begin, _ in ranges], [end - begin for begin, end in ranges])


def describe_maps(maps: Sequence[AxisMap], method: str = "linear") -> Iterator[str]:
    """Say how each axis is resampled, unless it is only copied."""
    for name, each in zip("zyx"[3 - len(maps) :], maps, strict=True):
        if not each.copies:
            how = "mean" if each.ratio > 1 and method == "linear" else method
            how = how if each.order is None else {0: "nearest", 1: "linear", 3: "cubic"}[each.order]
            yield f"{name} times {float(1 / each.ratio):.4g} ({how})"
