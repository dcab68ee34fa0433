"""A mask of any resolution and offset, looked up at the centres of output voxels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Roi

from blockpredict.errors import VolumeError
from blockpredict.volumes.sampling import grid_of, grown
from blockpredict.volumes.units import convert
from blockpredict.volumes.volume import Volume

_PIECE_BYTES = 16 << 20
# In mask voxels. A centre on an edge belongs to the later voxel, whichever way floats round.
_EDGE = 1e-6


@dataclass(frozen=True)
class _Span:
    """Along one axis: a stretch of the mask, and which of its voxels each block looks at."""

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


class Mask:
    """`voxel_size`, `offset` (the corner of voxel 0), `units` and `ndim` describe the output.

    A 2D mask applies to every section. NaN counts as absent.
    """

    def __init__(
        self,
        volume: Volume,
        voxel_size: Sequence[float],
        offset: Sequence[float],
        units: str | None,
        ndim: int = 3,
    ) -> None:
        facts, key = volume.facts, volume.key
        if facts.channels != 1:
            raise VolumeError(
                f"{key}: {facts.location} has {facts.channels} channels. "
                f"Set {key}.channels to the one that is the mask, such as [0]."
            )
        if ndim == 2 and facts.shape[0] > 1:
            raise VolumeError(
                f"{key}: {facts.location} has {facts.shape[0]} sections, but the input is 2D. "
                "Give a 2D mask."
            )
        self.volume = volume
        own_size = np.array([convert(size, facts.units, units) for size in facts.voxel_size])
        own_offset = np.array([convert(start, facts.units, units) for start in facts.offset])
        # Output position p lies at p * ratio + origin, in mask voxels.
        self._ratio = np.array(voxel_size) / own_size
        self._origin = (np.array(offset) - own_offset) / own_size
        if 2 in (facts.ndim, ndim):
            self._ratio[0] = self._origin[0] = 0
        self._piece = grown(facts.chunk_shape, facts.shape, _PIECE_BYTES // volume.voxel_bytes)

    def read(self, roi: Roi) -> np.ndarray:
        """For each output voxel of `roi`, whether the mask at its centre is nonzero."""
        return self.occupied_blocks(roi, (1, 1, 1))

    def occupied_blocks(self, roi: Roi, block_shape: Sequence[int]) -> np.ndarray:
        """For each block of the grid that starts at `roi.offset`, whether `read` has any true.

        Each needed part of the mask is read at most once, a piece at a time.
        """
        occupied = np.zeros(grid_of(roi.shape, block_shape), bool)
        per_axis = [self._spans(a, roi.begin[a], roi.shape[a], block_shape[a]) for a in range(3)]
        for spans in itertools.product(*per_axis):
            blocks = tuple(span.blocks for span in spans)
            if occupied[blocks].all():
                continue
            values = self.volume.read(Roi([s.begin for s in spans], [s.length for s in spans]))[0]
            inside = np.abs(values) > 0 if values.dtype.kind == "f" else values != 0
            if not inside.any():
                continue
            # Axes that shrink go first, so that nothing is larger than the piece or the result.
            for axis in sorted((2, 1, 0), key=lambda a: len(spans[a].starts) > spans[a].length):
                inside = spans[axis].reduce(inside, axis)
            occupied[blocks] |= inside
        return occupied

    def _spans(self, axis: int, begin: int, length: int, block_side: int) -> list[_Span]:
        steps = np.arange(length)
        centres = (begin + steps + 0.5) * self._ratio[axis] + self._origin[axis]
        voxels, blocks = np.floor(centres + _EDGE).astype(np.int64), steps // block_side
        keep = (voxels >= 0) & (voxels < self.volume.facts.shape[axis])
        keep[1:] &= (np.diff(voxels) > 0) | (np.diff(blocks) > 0)
        voxels, blocks = voxels[keep], blocks[keep]
        if not len(voxels):
            return []
        cuts = np.flatnonzero(np.diff(voxels // self._piece[axis])) + 1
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
