"""What `flows` does with each whole object: judge its flows, and fill its holes."""

import numpy as np
from numpy.typing import NDArray

from blockpredict.tasks.segment.kernels.compiling import compiled

Doubles = NDArray[np.float64]


def flow_error(cell: NDArray[np.bool_], flows: NDArray[np.float32]) -> float:
    """Return the mean squared difference between flows and those that a 2D shape would have.

    `cell` is the shape in its box, and `flows` has the axes channel, y, x. A shape's flows are
    the direction of the heat that spreads in it from its centre.
    """
    inside, heat, hotter = np.zeros((3, cell.shape[0] + 2, cell.shape[1] + 2))
    inside[1:-1, 1:-1] = cell
    return _flow_error(inside.ravel(), inside.shape[1], flows, heat.ravel(), hotter.ravel())


@compiled
def _flow_error(
    inside: Doubles, width: int, flows: NDArray[np.float32], heat: Doubles, hotter: Doubles
) -> float:
    count = sum_y = sum_x = 0
    for at in range(len(inside)):
        if inside[at]:
            count, sum_y, sum_x = count + 1, sum_y + at // width, sum_x + at % width
    centre, nearest = 0, np.inf
    for at in range(len(inside)):
        distance = (at % width - sum_x / count) ** 2 + (at // width - sum_y / count) ** 2
        if inside[at] and distance < nearest:
            centre, nearest = at, distance
    weights = inside[width + 1 :]
    for _ in range(2 * (len(inside) // width + width)):
        heat[centre] += 1
        # Views that start at 0, which lets the loop be vectorised.
        up, row, down, result = heat, heat[width:], heat[2 * width :], hotter[width + 1 :]
        for at in range(len(inside) - 2 * width - 2):
            near = row[at + 1] + up[at + 1] + down[at + 1] + row[at] + row[at + 2]
            around = near + up[at] + up[at + 2] + down[at] + down[at + 2]
            result[at] = 1 / 9 * around * weights[at]
        heat, hotter = hotter, heat
    total = 0.0
    for at in range(len(inside)):
        if inside[at]:
            y, x = at // width - 1, at % width - 1
            dy, dx = heat[at + width] - heat[at - width], heat[at + 1] - heat[at - 1]
            length = 1e-60 + np.sqrt(dy * dy + dx * dx)
            total += (dy / length - flows[0, y, x]) ** 2 + (dx / length - flows[1, y, x]) ** 2
    return total / count


def holes(cell: NDArray[np.bool_], is_3d: bool) -> NDArray[np.bool_]:
    """Return the voxels that a shape cuts off from the faces of its box, z, y, x."""
    within = (slice(1, -1) if is_3d else slice(None), slice(1, -1), slice(1, -1))
    shut = np.ones(np.add(cell.shape, (2 * is_3d, 2, 2)), bool)
    shut[within] = ~cell
    strides = shut.strides[0] * is_3d, shut.strides[1], 1
    _flood(shut.ravel(), strides, np.empty(shut.size, np.int64))
    return shut[within]


@compiled
def _flood(
    shut: NDArray[np.bool_], strides: tuple[int, int, int], stack: NDArray[np.int64]
) -> None:
    """Clear what is connected to the first voxel. A step that wraps around stays in the margin."""
    shut[0], stack[0], height = False, 0, 1
    while height:
        height -= 1
        voxel = stack[height]
        for stride in strides:
            for other in (voxel - stride, voxel + stride):
                if 0 <= other < len(shut) and shut[other]:
                    shut[other], stack[height], height = False, other, height + 1
