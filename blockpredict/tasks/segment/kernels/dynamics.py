"""The dynamics of `flows`: voxels follow their flows, and the places where they end make seeds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.kernels.compiling import compiled

Floats = NDArray[np.float32]

# Of the voxels that end in one place: a seed has more than the first, and grows through the second.
_SEED_COUNT, _GROWTH_COUNT = 10, 2
SEED_RADIUS, GROWTH = 2, 5
_BATCH = 256  # voxels that move together, so that one's step need not wait for another's
_ROUND = 4  # steps between looks at which voxels have come to rest


def follow(
    flows: Floats, foreground: NDArray[np.bool_], starts: Integers, steps: int, reach: int
) -> tuple[Integers, NDArray[np.bool_]]:
    """Return the index at which each voxel of `starts` ends, and whether it went as far as `reach`.

    `flows` has a row for each foreground voxel, with its step along y and x, or z, y and x.
    """
    _, rows, columns = shape = foreground.shape
    axes = flows.shape[1]
    # The last voxels have neighbours too, whose weight is 0.
    field = np.zeros((foreground.size + (axes == 3) * rows * columns + columns + 1, axes), "f4")
    field[np.flatnonzero(foreground)] = flows
    ends, went_far = starts.copy(), np.zeros(len(starts), bool)
    scratch = np.zeros((_BATCH, 13), "f4"), np.zeros(_BATCH, np.int64)
    _follow(field.ravel(), axes, shape, steps, np.float32(reach), ends, went_far, *scratch)
    return ends, went_far


@compiled
def _follow(
    field: Floats,
    axes: int,
    shape: tuple[int, int, int],
    steps: int,
    reach: np.float32,
    places: Integers,
    went_far: NDArray[np.bool_],
    state: Floats,
    voxels: Integers,
) -> None:
    """Move `places` to their ends. Positions are relative to the start, so blocks round alike."""
    at, before, low, high, farthest = 0, 3, 6, 9, 12  # columns of `state`; all but one have z, y, x
    strides = shape[1] * shape[2], shape[2], 1
    for first in range(0, len(places), _BATCH):
        moving, left = min(_BATCH, len(places) - first), steps
        for row in range(moving):
            voxels[row], state[row, farthest] = first + row, 0
            for axis in range(3):
                along = places[first + row] // strides[axis] % shape[axis]
                state[row, at + axis] = state[row, before + axis] = 0
                state[row, low + axis] = max(-along, -reach)
                state[row, high + axis] = min(shape[axis] - 1 - along, reach)
        while moving:
            count = (left - 1) % _ROUND + 1
            for _ in range(count):
                for row in range(moving):
                    z, y, x = state[row, at], state[row, at + 1], state[row, at + 2]
                    z0, y0, x0 = np.floor(z), np.floor(y), np.floor(x)
                    corner = places[voxels[row]] + int(y0) * strides[1] + int(x0)
                    if axes == 2:
                        dy = _bilinear(field, corner * 2, 2, strides[1], y - y0, x - x0)
                        dx = _bilinear(field, corner * 2 + 1, 2, strides[1], y - y0, x - x0)
                    else:
                        corner = (corner + int(z0) * strides[0]) * 3
                        dz = _trilinear(field, corner, strides, z - z0, y - y0, x - x0)
                        dy = _trilinear(field, corner + 1, strides, z - z0, y - y0, x - x0)
                        dx = _trilinear(field, corner + 2, strides, z - z0, y - y0, x - x0)
                        state[row, at] = z = min(max(z + dz, state[row, low]), state[row, high])
                    y = min(max(y + dy, state[row, low + 1]), state[row, high + 1])
                    x = min(max(x + dx, state[row, low + 2]), state[row, high + 2])
                    state[row, at + 1], state[row, at + 2] = y, x
                    state[row, farthest] = max(state[row, farthest], abs(z), abs(y), abs(x))
            left -= count
            # A voxel that is back where it was a round ago is there after every further round.
            for row in range(moving - 1, -1, -1):
                rests = count == _ROUND
                for axis in range(3):
                    rests &= state[row, at + axis] == state[row, before + axis]
                    state[row, before + axis] = state[row, at + axis]
                if rests or not left:
                    went_far[voxels[row]] = state[row, farthest] >= reach
                    for axis in range(3):
                        places[voxels[row]] += int(np.floor(state[row, at + axis])) * strides[axis]
                    moving -= 1
                    voxels[row] = voxels[moving]
                    for column in range(state.shape[1]):
                        state[row, column] = state[moving, column]


@compiled
def _bilinear(
    field: Floats, index: int, axes: int, columns: int, y: np.float32, x: np.float32
) -> np.float32:
    below = index + axes * columns
    # Unsigned, which spares a test for a negative index.
    a, b = field[np.uint64(index)], field[np.uint64(index + axes)]
    c, d = field[np.uint64(below)], field[np.uint64(below + axes)]
    upper, lower = a + (b - a) * x, c + (d - c) * x
    return np.float32(upper + (lower - upper) * y)


@compiled
def _trilinear(
    field: Floats,
    index: int,
    strides: tuple[int, int, int],
    z: np.float32,
    y: np.float32,
    x: np.float32,
) -> np.float32:
    near = _bilinear(field, index, 3, strides[1], y, x)
    far = _bilinear(field, index + 3 * strides[0], 3, strides[1], y, x)
    return near + (far - near) * z


def seeds_of(ends: Integers, counts: NDArray[Any], is_3d: bool) -> Integers:
    """Return the row of each end's seed, or -1. `ends` are rows of z, y and x, in C order."""
    seeds = np.full(len(ends), -1)
    rows = np.flatnonzero(counts > _GROWTH_COUNT)
    rows = rows[counts[rows].argsort(kind="stable")]  # so that a later one is stronger
    places, counts = ends[rows] * (1 if is_3d else 2 * SEED_RADIUS, 1, 1), counts[rows]
    weak = int(counts.searchsorted(_SEED_COUNT, "right"))
    best = np.concatenate([np.full(weak, -1), np.arange(weak, len(rows))])
    lower, higher = _pairs(places[weak:], SEED_RADIUS) + weak
    best[lower[counts[lower] < counts[higher]]] = -1
    u, v = _pairs(places, 1)
    u, v = np.concatenate([u, v]), np.concatenate([v, u])
    for _ in range(GROWTH):
        np.maximum.at(best, u, best[v])
    seeds[rows] = np.where(best < 0, -1, rows[best])
    return seeds


def _pairs(places: Integers, radius: int) -> Integers:
    """Return the lower and the higher row of all pairs that are so near along every axis."""
    return np.asarray(KDTree(places).query_pairs(radius, np.inf, output_type="ndarray").T)
