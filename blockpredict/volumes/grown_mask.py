"""A mask with a margin."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.geometry.blocks import Triple
from blockpredict.volumes.mask import EMPTY, Digests, Mask, hash_indices
from blockpredict.volumes.sampling import grid_of

_SUMMED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class _Ranges:
    """Some mask voxels along one axis, and the range of them that each of some blocks reaches."""

    axis: int
    voxels: range
    blocks: slice
    begins: np.ndarray  # counted from the first of `voxels`
    ends: np.ndarray

    def any_inside(self, inside: np.ndarray) -> np.ndarray:
        return self._sums(inside, np.ones(len(self.voxels), np.uint32), bool)

    def weighted_sums(self, values: np.ndarray) -> np.ndarray:
        """Sum each block's values times fixed random weights, modulo 2**64."""
        return self._sums(values, hash_indices(3 * np.array(self.voxels) + self.axis), np.uint64)

    def _sums(self, values: np.ndarray, weights: np.ndarray, dtype: type) -> np.ndarray:
        values = np.moveaxis(values, self.axis, -1)
        rows = values.reshape(-1, len(weights))
        sums: np.ndarray = np.zeros((len(rows), len(self.begins)), dtype)
        step = max(1, _SUMMED_AT_ONCE // max(len(weights), len(self.begins)))
        for first in range(0, len(rows), step):
            if (part := rows[first : first + step]).any():
                totals = np.pad((part * weights).cumsum(1, weights.dtype), ((0, 0), (1, 0)))
                sums[first : first + step] = totals[:, self.ends] - totals[:, self.begins]
        return np.moveaxis(sums.reshape(*values.shape[:-1], -1), -1, self.axis)


class GrownMask(Mask):
    """An output voxel is inside if any voxel of the mask is, up to `margin` output voxels away.

    Every voxel of a finer mask counts, so that a thin part can't fall between two centres.
    """

    def __init__(self, *of_mask: Any, margin: Triple) -> None:
        super().__init__(*of_mask)
        self._margin = margin

    def occupied_blocks(self, roi: Roi, block_shape: Sequence[int]) -> np.ndarray:
        occupied = np.zeros(grid_of(roi.shape, block_shape), bool)
        for ranges, inside in self._reached(roi, block_shape):
            occupied[_blocks_of(ranges)] |= inside.all() or _any_inside(inside, ranges)
        return occupied

    def block_digests(self, roi: Roi, block_shape: Sequence[int]) -> Digests:
        occupied = np.zeros(grid_of(roi.shape, block_shape), bool)
        sums = np.zeros(occupied.shape, np.uint64)
        for ranges, inside in self._reached(roi, block_shape):
            occupied[_blocks_of(ranges)] |= inside.all() or _any_inside(inside, ranges)
            sums[_blocks_of(ranges)] += _reduced(inside, ranges, _Ranges.weighted_sums)
        return np.where(occupied, sums << 2 | 3, np.uint64(EMPTY))

    def voxels_under(self, roi: Roi) -> Roi:
        per_axis = self._ranges(roi, roi.shape)
        if not all(per_axis):
            return Roi((0, 0, 0), (0, 0, 0))
        begin = Coordinate(ranges[0].voxels.start for ranges in per_axis)
        return Roi(begin, Coordinate(ranges[-1].voxels.stop for ranges in per_axis) - begin)

    def _reached(
        self, roi: Roi, block_shape: Sequence[int]
    ) -> Iterator[tuple[Sequence[_Ranges], np.ndarray]]:
        """Yield each non-empty box of the mask that `roi` reaches, as its ranges and its voxels."""
        for ranges in itertools.product(*self._ranges(roi, block_shape)):
            box = Roi([r.voxels.start for r in ranges], [len(r.voxels) for r in ranges])
            if (inside := self.values.inside(self.volume.read(box)[0])).any():
                yield ranges, inside

    def _ranges(self, roi: Roi, block_shape: Sequence[int]) -> list[list[_Ranges]]:
        rows = zip(range(3), roi.begin, roi.end, block_shape, strict=True)
        return [[] if roi.empty else list(self._ranges_along(*row)) for row in rows]

    def _ranges_along(self, axis: int, begin: int, end: int, side: int) -> Iterator[_Ranges]:
        info, margin, step = self.volume.info, self._margin[axis], self._box[axis]
        firsts = np.arange(begin, end, side)
        begins = info.nearest(self._output, axis, firsts - margin)
        ends = info.nearest(self._output, axis, np.minimum(firsts + side, end) - 1 + margin) + 1
        low, high = max(0, int(begins[0])), min(info.shape[axis], int(ends[-1]))
        for corner in range(low // step * step, high, step):
            voxels = range(max(corner, low), min(corner + step, high))
            first, last = ends.searchsorted(voxels.start, "right"), begins.searchsorted(voxels.stop)
            if voxels and first < last:
                own = (np.stack([begins, ends])[:, first:last] - voxels.start).clip(0, len(voxels))
                yield _Ranges(axis, voxels, slice(first, last), *own)


def _blocks_of(ranges: Sequence[_Ranges]) -> tuple[slice, ...]:
    return tuple(each.blocks for each in ranges)


def _any_inside(inside: np.ndarray, ranges: Sequence[_Ranges]) -> np.ndarray:
    return _reduced(inside, ranges, _Ranges.any_inside)


def _reduced(
    values: np.ndarray,
    ranges: Sequence[_Ranges],
    reduce: Callable[[_Ranges, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Leave one value for each block. The axes that shrink go first, to save memory."""
    in_order = sorted(ranges, key=lambda each: len(each.begins) / len(each.voxels))
    return functools.reduce(lambda left, each: reduce(each, left), in_order, values)
