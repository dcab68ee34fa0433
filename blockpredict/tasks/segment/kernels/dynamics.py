"""The dynamics of `flows`: voxels follow their flows, and the places where they end make seeds."""

from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray
from scipy.spatial import KDTree

from blockpredict.geometry.blocks import Triple, slices_of, triple
from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.kernels.compiling import compiled

Float = np.float32
Floats = NDArray[Float]

# Of the voxels that end in one place: a seed has more than the first, and grows through the second.
_SEED_COUNT, _GROWTH_COUNT = 10, 2
SEED_RADIUS, GROWTH = 2, 5
_BATCH = 256  # voxels that move together, so that one's step need not wait for another's
_ROUND = 4  # steps between looks at which voxels have come to rest


def follow(
    flows: Floats,
    foreground: NDArray[np.bool_],
    read: Roi,
    block: Roi,
    shape: Triple,
    steps: int,
    reach: int,
) -> tuple[Integers, NDArray[np.bool_]]:
    """Return the index at which each foreground voxel of a block ends, and which went `reach` far.

    `foreground` covers `read`. `flows` has the steps of its voxels that are set: a row for each of
    y and x, or of z, y and x.
    """
    margin = Coordinate(len(flows) == 3, 1, 1)  # of zeros, beyond the volume's faces
    held, chosen = read.grow(margin, margin), np.pad(foreground, np.c_[margin, margin])
    field = np.zeros((held.size, len(flows)), np.float32)
    for axis, flow in enumerate(flows):
        field[:, axis][chosen.ravel()] = flow
    own, within = np.zeros_like(chosen), slices_of(block, held)
    own[within] = chosen[within]
    starts = np.flatnonzero(own)
    ends, went_far = np.zeros(len(starts), np.int64), np.zeros(len(starts), bool)
    place = triple(held.begin), triple(held.shape), shape
    scratch = np.zeros((_BATCH, 16), np.float32), np.zeros(_BATCH, np.int64)
    _follow(field.ravel(), len(flows), *place, starts, steps, reach, ends, went_far, *scratch)
    return ends, went_far


@compiled
def _follow(
    field: Floats,
    axes: int,
    begin: Triple,
    held: Triple,
    shape: Triple,
    starts: Integers,
    steps: int,
    reach: int,
    ends: Integers,
    went_far: NDArray[np.bool_],
    state: Floats,
    voxels: Integers,
) -> None:
    """Fill in `ends` and `went_far`. `starts` index the field, which has the shape `held`.

    A position is relative to its start, so that all blocks round it alike.
    """
    at, before, low, high, shift, farthest = 0, 3, 6, 9, 12, 15  # columns of `state`: z, y, x
    strides, in_volume = (held[1] * held[2], held[2], 1), (shape[1] * shape[2], shape[2], 1)
    # In 3D, Cellpose reads the flows off centre: by -0.5 at an axis's first voxel, 0.5 at its last.
    gain_z, gain_y, gain_x = _gain(shape[0]), _gain(shape[1]), _gain(shape[2])
    for first in range(0, len(starts), _BATCH):
        moving, left = min(_BATCH, len(starts) - first), steps
        for row in range(moving):
            voxels[row], state[row, farthest] = first + row, 0
            for axis in range(3):
                along = starts[first + row] // strides[axis] % held[axis] + begin[axis]
                last = shape[axis] - 1
                ends[first + row] += along * in_volume[axis]
                state[row, at + axis] = state[row, before + axis] = 0
                state[row, low + axis] = max(-along, -reach)
                state[row, high + axis] = min(last - along, reach)
                state[row, shift + axis] = along / last - 0.5 if last else 0
        while moving:
            count = (left - 1) % _ROUND + 1
            for _ in range(count):
                for row in range(moving):
                    z, y, x = state[row, at], state[row, at + 1], state[row, at + 2]
                    start = starts[voxels[row]]
                    if axes == 2:
                        dy, dx = _in_section(field, start, strides[1], y, x)
                    else:
                        dz, dy, dx = _in_volume(
                            field,
                            start,
                            strides,
                            z * gain_z + state[row, shift],
                            y * gain_y + state[row, shift + 1],
                            x * gain_x + state[row, shift + 2],
                        )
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
                        moved = int(np.floor(state[row, at + axis]))
                        ends[voxels[row]] += moved * in_volume[axis]
                    moving -= 1
                    voxels[row] = voxels[moving]
                    for column in range(state.shape[1]):
                        state[row, column] = state[moving, column]


@compiled
def _gain(length: int) -> Float:
    return np.float32(length / max(length - 1, 1))


@compiled
def _in_section(field: Floats, start: int, columns: int, y: Float, x: Float) -> tuple[Float, Float]:
    """Return the flows at a position relative to `start`."""
    y0, x0 = np.floor(y), np.floor(x)
    corner, y, x = 2 * (start + int(y0) * columns + int(x0)), y - y0, x - x0
    return _bilinear(field, corner, 2, columns, y, x), _bilinear(
        field, corner + 1, 2, columns, y, x
    )


@compiled
def _in_volume(
    field: Floats, start: int, strides: Triple, z: Float, y: Float, x: Float
) -> tuple[Float, Float, Float]:
    z0, y0, x0 = np.floor(z), np.floor(y), np.floor(x)
    corner = 3 * (start + int(z0) * strides[0] + int(y0) * strides[1] + int(x0))
    z, y, x = z - z0, y - y0, x - x0
    dz, dy = (
        _trilinear(field, corner, strides, z, y, x),
        _trilinear(field, corner + 1, strides, z, y, x),
    )
    return dz, dy, _trilinear(field, corner + 2, strides, z, y, x)


@compiled
def _bilinear(field: Floats, index: int, axes: int, columns: int, y: Float, x: Float) -> Float:
    below = index + axes * columns
    # Unsigned, which spares a test for a negative index.
    a, b = field[np.uint64(index)], field[np.uint64(index + axes)]
    c, d = field[np.uint64(below)], field[np.uint64(below + axes)]
    upper, lower = a + (b - a) * x, c + (d - c) * x
    return np.float32(upper + (lower - upper) * y)


@compiled
def _trilinear(field: Floats, index: int, strides: Triple, z: Float, y: Float, x: Float) -> Float:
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
