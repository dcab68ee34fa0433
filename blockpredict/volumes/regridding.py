"""The arithmetic of bringing voxels from one grid to another, axis by axis.

A new voxel is computed from its own index alone, so it has the same bits in any region.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import numpy as np
from funlib.geometry import Roi

from blockpredict.volumes.units import convert, exact

_SIZE_ROUNDING = 2e-7  # relative: a voxel size may have been through float32
_OFFSET_ROUNDING = Fraction(1, 1000)  # of a voxel


class Placed(Protocol):
    """Voxels in physical space, such as a `VolumeFacts`. `offset` is the first one's corner."""

    @property
    def shape(self) -> tuple[int, int, int]: ...
    @property
    def voxel_size(self) -> tuple[float, float, float]: ...
    @property
    def offset(self) -> tuple[float, float, float]: ...
    @property
    def units(self) -> str | None: ...


@dataclass(frozen=True)
class AxisMap:
    """Where new voxels lie along one axis of `length` old ones.

    New voxel i begins at `start + i * ratio`, in old voxels.
    """

    ratio: Fraction
    start: Fraction
    length: int

    @property
    def copies(self) -> bool:
        """Whether each new voxel is an old one."""
        return self.ratio == 1 and self.start.denominator == 1

    def covering(self, begin: Fraction | int, end: Fraction | int) -> tuple[int, int]:
        """Return the begin and end of the new voxels that cover a range of old ones."""
        low, high = ((position - self.start) / self.ratio for position in (begin, end))
        return math.floor(low), math.ceil(high)

    def taps(self, begin: int, end: int, nearest: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the old voxels that make each new one, and their weights, both as (tap, voxel)."""
        # Positions are whole numbers of any size, in parts of an old voxel.
        parts = 2 * math.lcm(self.ratio.denominator, self.start.denominator)
        width = int(self.ratio * parts)
        low = np.array(range(begin, end), object) * width + int(self.start * parts)
        centre = low + width // 2
        if nearest or self.copies:
            indices, weights = (centre // parts)[None], np.ones((1, end - begin))
        elif self.ratio <= 1:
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
        indices = np.where(shares > 0, indices, indices[0]).astype(int).clip(0, self.length - 1)
        used = shares.any(1)
        return indices[used], shares[used]


def axis_maps(old: Placed, new: Placed) -> list[AxisMap]:
    """Relate two grids. What differs from a simple relation only by rounding is taken for it."""
    maps = []
    for axis, length in enumerate(old.shape):
        size, corner = (
            exact(convert(values[axis], old.units, new.units))
            for values in (old.voxel_size, old.offset)
        )
        ratio = exact(new.voxel_size[axis]) / size
        if math.isclose(simple := ratio.limit_denominator(1000), ratio, rel_tol=_SIZE_ROUNDING):
            ratio = simple
        start = (exact(new.offset[axis]) - corner) / size
        # Corners that meet: of the old grid and of some new voxel, or the other way round.
        for step in (ratio, Fraction(1)):
            if abs(round(start / step) * step - start) <= _OFFSET_ROUNDING * min(ratio, Fraction(1)):
                start = round(start / step) * step
                break
        maps.append(AxisMap(ratio, start, length))
    return maps


def covering(maps: Sequence[AxisMap], old: Roi) -> Roi:
    """Return the new voxels that cover a region of old ones. They may reach outside the grid."""
    return _roi([m.covering(b, e) for m, b, e in zip(maps, old.begin, old.end, strict=True)])


def affected_by(maps: Sequence[AxisMap], old: Roi) -> Roi:
    """Return the new voxels that may change with a region of old ones."""
    reach = [Fraction(0 if m.ratio > 1 or m.copies else 1, 2) for m in maps]
    rows = zip(maps, old.begin, old.end, reach, strict=True)
    return _roi([m.covering(b - more, e + more) for m, b, e, more in rows])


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
        # Picking along x is slowest, so it is done while the array is at its smallest.
        shrinking = [axis for axis in (0, 1, 2) if self._maps[axis].ratio > 1]
        for axis in [*shrinking, *(axis for axis in (2, 1, 0) if axis not in shrinking)]:
            indices, weights = self._taps[axis]
            indices = indices - self.source.begin[axis]
            if self._maps[axis].copies and indices.shape[1] == voxels.shape[axis + 1]:
                continue
            if len(indices) == 1:
                voxels = voxels.take(indices[0], axis + 1)
                continue
            shares = weights.astype(dtype).reshape(*weights.shape, *(1,) * (2 - axis))
            total = voxels.take(indices[0], axis + 1) * shares[0]
            for picked, share in zip(indices[1:], shares[1:], strict=True):
                total += voxels.take(picked, axis + 1) * share
            voxels = total
        return np.ascontiguousarray(voxels, dtype)


def _roi(ranges: Sequence[tuple[int, int]]) -> Roi:
    return Roi([begin for begin, _ in ranges], [end - begin for begin, end in ranges])
