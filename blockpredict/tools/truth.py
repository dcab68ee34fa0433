"""True labels, read on the grid of a job's output."""

from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.config.quantities import format_list
from blockpredict.errors import VolumeError, describe
from blockpredict.geometry.units import convert
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.plans import Plan
from blockpredict.volumes.alignment import aligned
from blockpredict.volumes.volume import Volume

_SLACK = 1e-6  # of a voxel


class Truth:
    """Gives each output voxel the true label under its centre. `overlap` has those with one."""

    def __init__(self, volume: Volume, plan: Plan, first: VolumeInfo) -> None:
        """`first` is the first input as it is read now, which an old plan may place elsewhere."""
        info, planned = volume.info, plan.inputs[0].info.as_given
        if info.ndim != plan.ndim or plan.time_count not in (1, volume.time_count):
            raise VolumeError(
                f"The truth is {info.ndim}D with {volume.time_count} time point(s), and the "
                f"output {plan.ndim}D with {plan.time_count}. Give labels of the same kind."
            )
        if plan.shape != first.shape and _lies_on_output(info, plan):
            own = {"voxel_size": plan.voxel_size, "offset": plan.offset, "units": plan.units}
            self.volume, first = volume.with_info(info.model_copy(update=own)), planned
        else:
            self.volume = aligned(volume, first, None)
        place = info = self.volume.info
        self._indices, begin = [], []
        for axis, length in enumerate(plan.shape):
            size, offset = (
                convert(values[axis], place.units, first.units)
                for values in (place.voxel_size, place.offset)
            )
            centres = plan.offset[axis] + (np.arange(length) + 0.5) * plan.voxel_size[axis]
            in_voxels = (centres - planned.offset[axis]) / planned.voxel_size[axis]
            centres = first.offset[axis] + in_voxels * first.voxel_size[axis]
            indices = np.floor((centres - offset) / size + _SLACK).astype(np.int64)
            indices *= axis >= 3 - plan.ndim  # a 2D image's one section has no place
            begin.append(np.count_nonzero(indices < 0))
            self._indices.append(indices[indices < info.shape[axis]])
        self.overlap = Roi(begin, Coordinate(map(len, self._indices)) - Coordinate(begin))
        if self.overlap.empty:
            raise VolumeError(
                f"The truth does not overlap the output.\n  truth:  {_where(place)}\n"
                f"  output: {_where(plan)}\nCheck --truth, and the offset in its metadata."
            )

    def read(self, roi: Roi, time: int) -> NDArray[Any]:
        """Return c, z, y, x for a part of `overlap`."""
        wanted = [each[part] for each, part in zip(self._indices, roi.to_slices(), strict=True)]
        box = Roi([each[0] for each in wanted], [each[-1] + 1 - each[0] for each in wanted])
        try:
            labels = self.volume.at_time(self.volume.time + time).read(box)
        except Exception as error:  # each library has its own
            raise VolumeError(f"The truth can't be read at {box}: {describe(error)}") from error
        for axis, each in enumerate(wanted):
            if not (np.diff(each) == 1).all():
                labels = labels.take(each - each[0], axis + 1)
        if labels.dtype.kind == "f" and not np.array_equal(labels, np.rint(labels)):
            raise VolumeError("The truth has values that are not whole numbers. Give labels.")
        return labels


def _lies_on_output(info: VolumeInfo, plan: Plan) -> bool:
    """Whether a truth with no origin has the output's shape, and no other voxel size."""
    if info.anchor == "stated" or info.raw_grid or info.shape != plan.shape:
        return False
    size = [convert(side, info.units, plan.units) for side in info.voxel_size[-plan.ndim :]]
    is_same = np.allclose(size, plan.voxel_size[-plan.ndim :], rtol=1e-5, atol=0)
    return is_same or info.origins["voxel_size"] == "default"


def _where(grid: VolumeInfo | Plan) -> str:
    return (
        f"shape {list(grid.shape)}, voxel size {format_list(grid.voxel_size)}, "
        f"offset {format_list(grid.offset)} {grid.units or ''}"
    )
