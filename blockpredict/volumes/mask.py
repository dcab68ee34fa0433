"""A mask of any resolution and offset, looked up at the centres of output voxels."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.errors import VolumeError
from blockpredict.geometry.grid import Grid
from blockpredict.volumes.mask_values import MaskValues
from blockpredict.volumes.sampling import Shape, capped, grid_of, grown
from blockpredict.volumes.volume import Volume

Digests = NDArray[np.uint64]
UNREAD, EMPTY = 0, 1  # any other digest is of a block with a voxel in the mask

_PIECE_BYTES = 16 << 20
_SUMMED_AT_ONCE = 1 << 18
_MAX_BLOCKS_AT_ONCE = 1 << 18
_MAX_LENGTH_AT_ONCE = 1 << 20  # output voxels


@dataclass(frozen=True)
class _Span:
    """A range of mask voxels along one axis, and which of them each block samples."""

    begin: int
    length: int
    voxels: np.ndarray  # counted from `begin`, block after block
    starts: np.ndarray  # where each block's voxels start in `voxels`
    blocks: slice

    def reduce(self, inside: np.ndarray, axis: int) -> np.ndarray:
        inside = inside.take(self.voxels, axis)
        if len(self.starts) == len(self.voxels):
            return inside
        return np.logical_or.reduceat(inside, self.starts, axis)

    def weighted_sums(self, values: np.ndarray, axis: int) -> Digests:
        """Sum each block's values times fixed random weights, modulo 2**64."""
        weights = hash_indices(3 * (self.begin + self.voxels) + axis)
        values = np.moveaxis(values, axis, -1)
        rows = values.reshape(-1, self.length)
        sums = np.zeros((len(rows), len(self.starts)), np.uint64)
        step = max(1, _SUMMED_AT_ONCE // len(weights))
        for first in range(0, len(rows), step):
            if (part := rows[first : first + step]).any():
                terms = part.take(self.voxels, 1) * weights
                sums[first : first + step] = np.add.reduceat(terms, self.starts, 1)
        return np.moveaxis(sums.reshape(*values.shape[:-1], -1), -1, axis)


def hash_indices(indices: np.ndarray) -> Digests:
    """Hash indices with SplitMix64. Stored digests depend on these exact values.

    The hashes are made odd so that no product is 0.
    """
    bits = (indices.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    odd: Digests = ((bits ^ (bits >> 31)) | 1).astype(np.uint64)
    return odd


class Mask:
    """A mask volume, sampled on the output's voxel grid.

    `voxel_size`, `offset` (the corner of voxel 0), `units` and `ndim` describe the output.

    A 2D mask applies to every section. NaN counts as absent.
    """

    def __init__(
        self,
        volume: Volume,
        voxel_size: Sequence[float],
        offset: Sequence[float],
        units: str | None,
        ndim: int = 3,
        threshold: float | None = None,
    ) -> None:
        info, key = volume.info, volume.key
        if info.channels != 1:
            raise VolumeError(
                f"{key}: {info.location} has {info.channels} channels. "
                f"Set {key}.channels to the one that is the mask, such as [0]."
            )
        if ndim == 2 and info.shape[0] > 1:
            raise VolumeError(
                f"{key}: {info.location} has {info.shape[0]} sections, but the input is 2D. "
                "Give a 2D mask."
            )
        self.volume, self.values = volume, MaskValues(volume, threshold)
        place = {"voxel_size": voxel_size, "offset": offset, "units": units, "ndim": ndim}
        self._output = Grid.model_validate({"shape": (0, 0, 0), **place})  # of any extent
        self._ratio = np.divide(voxel_size, info.in_units(units).voxel_size)
        if 2 in (info.ndim, ndim):
            self._ratio[0] = 0
        self._box = grown(info.chunk_shape, info.shape, _PIECE_BYTES // volume.voxel_bytes)

    def read(self, roi: Roi) -> np.ndarray:
        """Return whether the centre of each output voxel of `roi` is inside the mask."""
        return self.occupied_blocks(roi, (1, 1, 1))

    def occupied_blocks(self, roi: Roi, block_shape: Sequence[int]) -> np.ndarray:
        """Return whether each block has a voxel in the mask. The grid starts at `roi.offset`.

        Each needed part of the mask is read at most once, a box at a time.
        """
        occupied = np.zeros(grid_of(roi.shape, block_shape), bool)
        for spans, inside in self._boxes(roi, block_shape):
            occupied[_blocks_of(spans)] |= _reduce_to_blocks(inside, spans, _Span.reduce)
        return occupied

    def block_digests(self, roi: Roi, block_shape: Sequence[int]) -> Digests:
        """Return an odd hash of the mask under each block, or `EMPTY` for a block outside it.

        The grid starts at `roi.offset`. The hash is a sum over voxels, so it is the same however
        the mask is chunked or read.
        """
        occupied = np.zeros(grid_of(roi.shape, block_shape), bool)
        sums = np.zeros(occupied.shape, np.uint64)
        for spans, inside in self._boxes(roi, block_shape):
            occupied[_blocks_of(spans)] |= _reduce_to_blocks(inside, spans, _Span.reduce)
            sums[_blocks_of(spans)] += _reduce_to_blocks(inside, spans, _Span.weighted_sums)
        return np.where(occupied, sums << 2 | 3, np.uint64(EMPTY))

    def voxels_under(self, roi: Roi) -> Roi:
        """Return the box of the mask's volume that `read(roi)` looks at. It may be empty."""
        per_axis = [self._spans(a, roi.begin[a], roi.shape[a], 1) for a in range(3)]
        if not all(per_axis):
            return Roi((0, 0, 0), (0, 0, 0))
        begin = Coordinate(spans[0].begin for spans in per_axis)
        return Roi(begin, Coordinate(s[-1].begin + s[-1].length for s in per_axis) - begin)

    def bytes_under(self, roi: Roi) -> float:
        lengths = np.clip(np.array(roi.shape) * self._ratio, 1, self.volume.info.shape)
        return float(math.prod(lengths)) * self.volume.voxel_bytes

    def blocks_per_piece(self, block_shape: Sequence[int]) -> Shape:
        """Return how many blocks to read together along each axis."""
        lengths = np.minimum(self._box / np.maximum(self._ratio, 1e-9), _MAX_LENGTH_AT_ONCE)
        return capped([max(1, int(n)) for n in lengths // block_shape], _MAX_BLOCKS_AT_ONCE)

    def _boxes(
        self, roi: Roi, block_shape: Sequence[int]
    ) -> Iterator[tuple[Sequence[_Span], np.ndarray]]:
        """Yield each non-empty box of the mask under `roi`, as its spans and a boolean array."""
        per_axis = [self._spans(a, roi.begin[a], roi.shape[a], block_shape[a]) for a in range(3)]
        for spans in itertools.product(*per_axis):
            values = self.volume.read(Roi([s.begin for s in spans], [s.length for s in spans]))[0]
            inside = self.values.inside(values)
            if inside.any():
                yield spans, inside

    def _spans(self, axis: int, begin: int, length: int, block_side: int) -> list[_Span]:
        steps = np.arange(length)
        voxels = self.volume.info.nearest(self._output, axis, begin + steps)
        blocks = steps // block_side
        keep = (voxels >= 0) & (voxels < self.volume.info.shape[axis])
        keep[1:] &= (np.diff(voxels) > 0) | (np.diff(blocks) > 0)
        voxels, blocks = voxels[keep], blocks[keep]
        if not len(voxels):
            return []
        cuts = np.flatnonzero(np.diff(voxels // self._box[axis])) + 1
        return [
            _Span(
                begin=int(own[0]),
                length=int(own[-1] - own[0]) + 1,
                voxels=own - own[0],
                starts=np.flatnonzero(np.diff(owners, prepend=-1)),
                blocks=slice(owners[0], owners[-1] + 1),
            )
            for own, owners in zip(np.split(voxels, cuts), np.split(blocks, cuts), strict=True)
        ]


def _blocks_of(spans: Sequence[_Span]) -> tuple[slice, ...]:
    return tuple(span.blocks for span in spans)


def _reduce_to_blocks(
    values: np.ndarray,
    spans: Sequence[_Span],
    reduce: Callable[[_Span, np.ndarray, int], np.ndarray],
) -> np.ndarray:
    """Apply `reduce` along all three axes, leaving one value per block.

    Axes that shrink go first, so that no intermediate is larger than the box or the result.
    """
    for axis in sorted((2, 1, 0), key=lambda a: len(spans[a].starts) > spans[a].length):
        values = reduce(spans[axis], values, axis)
    return values
