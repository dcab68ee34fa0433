"""A volume with its axes flipped and transposed to another direction, as it is read."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from funlib.geometry import Roi

from blockpredict.geometry.grid import Grid
from blockpredict.geometry.units import exact
from blockpredict.geometry.volume_info import Box, Direction, VolumeInfo
from blockpredict.volumes.derived import DerivedVolume
from blockpredict.volumes.volume import Source, Volume

AnyGrid = TypeVar("AnyGrid", bound=Grid)
RAS: Direction = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
TURNED = ", turned"  # ends the format of such a volume


@dataclass(frozen=True)
class Turn:
    """Flips and a transpose: new axis i is old axis `order[i]`, reversed if `flips[i]`."""

    order: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    @classmethod
    def towards(cls, own: Direction, wanted: Direction) -> "Turn":
        """Return the turn that brings axes nearest to `wanted`. Oblique ones don't reach it."""
        cosines = np.array(wanted) @ np.array(own).T
        order, free = [0, 0, 0], np.abs(cosines)
        for _ in range(3):
            new, old = divmod(int(free.argmax()), 3)
            order[new] = old
            free[new], free[:, old] = -1, -1
        return cls(tuple(order), tuple(bool(cosines[i, old] < 0) for i, old in enumerate(order)))

    def of_direction(self, direction: Direction) -> Direction:
        rows = np.array(direction)[list(self.order)] * np.where(self.flips, -1, 1)[:, None]
        z, y, x = map(tuple, (rows + 0.0).tolist())  # without negative zeros
        return z, y, x

    def of_grid(self, grid: AnyGrid) -> AnyGrid:
        """Return the same voxels, measured along the new axes."""
        rows = [(grid.shape[old], grid.voxel_size[old], grid.offset[old]) for old in self.order]
        corners = [
            float(-exact(corner) - length * exact(size)) if flip else corner
            for (length, size, corner), flip in zip(rows, self.flips, strict=True)
        ]
        shape, sizes, _ = zip(*rows, strict=True)
        return grid.model_copy(
            update={"shape": shape, "voxel_size": sizes, "offset": tuple(corners)}
        )

    def of_info(self, info: VolumeInfo) -> VolumeInfo:
        return self.of_grid(info).model_copy(
            update={
                "format": info.format + TURNED,
                "chunk_shape": tuple(info.chunk_shape[old] for old in self.order),
                "direction": info.direction and self.of_direction(info.direction),
                "redone": tuple(map(self._of_box, info.redone)),
                "header": None,
                "raw_grid": info.raw_grid and self.of_grid(info.raw_grid),
            }
        )

    def _of_box(self, box: Box) -> Box:
        rows = [(box.begin[old], box.end[old], box.within[old]) for old in self.order]
        rows = [
            (length - end, length - begin, length) if flip else (begin, end, length)
            for (begin, end, length), flip in zip(rows, self.flips, strict=True)
        ]
        begin, end, within = zip(*rows, strict=True)
        return Box(id=box.id, begin=begin, end=end, within=within)

    def source_of(self, roi: Roi, old_shape: tuple[int, ...]) -> Roi:
        """Return the old voxels that make a region of the new ones."""
        begin, shape = [0, 0, 0], [0, 0, 0]
        for new, old in enumerate(self.order):
            begin[old] = old_shape[old] - roi.end[new] if self.flips[new] else roi.begin[new]
            shape[old] = roi.shape[new]
        return Roi(begin, shape)

    def of_roi(self, roi: Roi, old_shape: tuple[int, ...]) -> Roi:
        """Return the new voxels that a region of the old ones becomes."""
        begin = [
            old_shape[old] - roi.end[old] if flip else roi.begin[old]
            for old, flip in zip(self.order, self.flips, strict=True)
        ]
        return Roi(begin, [roi.shape[old] for old in self.order])

    def of_voxels(self, voxels: np.ndarray) -> np.ndarray:
        """Return a turned view of a c, z, y, x array."""
        flipped = tuple(1 + axis for axis, flip in enumerate(self.flips) if flip)
        return np.flip(voxels.transpose(0, *(1 + old for old in self.order)), flipped)


def turned(volume: Volume, turn: Turn) -> Volume:
    """Wrap a volume so that it is read along the new axes. Closing the result closes it."""
    if turn == Turn():
        return volume
    shape = volume.info.shape
    source = Source(
        volume, lambda roi: turn.source_of(roi, shape), lambda roi: turn.of_roi(roi, shape)
    )
    return DerivedVolume(turn.of_info(volume.info), [source], turn.of_voxels)
