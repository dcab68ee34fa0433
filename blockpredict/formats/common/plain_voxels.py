"""Writing an output's voxels uncompressed and in order, as NIfTI and MRC hold them."""

import itertools
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Triple
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.exporter import Read

PIECE_BYTES = 64 << 20  # of the voxels that are read at once, unless one chunk is more


def write_voxels(
    file: IO[bytes],
    plan: Plan,
    output: OutputPlan,
    read: Read,
    dtype: np.dtype[Any],
    order: Triple = (0, 1, 2),
) -> Iterator[NDArray[Any]]:
    """Write them from the file's position, as c, t and then the axes in `order`.

    Each piece is yielded as it was read. Zeros are left as holes in the file.
    """
    start, whole, fastest = file.tell(), Roi((0, 0, 0), plan.shape), order[-1]
    shape = (math.prod(output.stored_channels), plan.time_count, *(plan.shape[a] for a in order))
    file.truncate(start + math.prod(shape) * dtype.itemsize)
    sides = list(output.chunks)
    sides[fastest] *= max(1, PIECE_BYTES // (math.prod(sides) * output.voxel_bytes))
    corners = list(map(range, (0, 0, 0), plan.shape, sides))
    for time, *corner in itertools.product(range(plan.time_count), *corners):
        yield (piece := read(Roi(corner, sides).intersect(whole), time, 0))
        piece = piece.transpose(0, *(1 + axis for axis in order))
        z, y, x = (corner[axis] for axis in order)
        for channel, plane in np.ndindex(piece.shape[:2]):
            rows = np.ascontiguousarray(piece[channel, plane], dtype)
            # Whole rows follow each other in the file.
            for row, run in enumerate([rows] if rows.shape[1] == shape[-1] else rows):
                if run.view(np.uint8).any():
                    index = np.ravel_multi_index((channel, time, z + plane, y + row, x), shape)
                    file.seek(start + int(index) * dtype.itemsize)
                    file.write(run.data)
