"""The growth of `seeded`: each foreground voxel takes the seed with the cheapest short path."""

import numpy as np
from numpy.typing import NDArray

from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.kernels.compiling import compiled


@compiled
def grow(
    seeds: Integers, inside: NDArray[np.bool_], boundary: NDArray[np.uint8], steps: int
) -> None:
    """Grow `seeds` in place. Only voxels that changed in one round can win in the next."""
    depth, rows, columns = seeds.shape
    labels, allowed, tolls = seeds.ravel(), inside.ravel(), boundary.ravel()
    costs = np.where(labels != 0, np.int32(0), np.int32(2**30))
    changed_in = np.zeros(labels.size, np.int16)
    front = np.flatnonzero(labels)
    strides, lengths = (rows * columns, columns, 1), (depth, rows, columns)
    for step in range(1, steps + 1):
        # All voxels move at once, so offers are made from the values before this round.
        old_costs, old_labels = costs[front], labels[front]
        for position in range(len(front)):
            for axis in range(3):
                along = front[position] // strides[axis] % lengths[axis]
                for sign in (-1, 1):
                    voxel = front[position] + sign * strides[axis]
                    if not (0 <= along + sign < lengths[axis] and allowed[voxel]):
                        continue
                    bid, name = old_costs[position] + 1 + tolls[voxel], old_labels[position]
                    if bid < costs[voxel] or (bid == costs[voxel] and name < labels[voxel]):
                        costs[voxel], labels[voxel], changed_in[voxel] = bid, name, step
        front = np.flatnonzero(changed_in == step)
