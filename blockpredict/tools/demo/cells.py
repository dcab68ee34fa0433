"""Synthetic volumes that look a little like electron microscopy of packed cells or neurites."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float32]
Shape = tuple[int, int, int]

SHAPE = (96, 192, 192)
_CELL_SPACING = 32  # voxels between the centres of neighbours, on average
_MEMBRANE_WIDTH = 2.0


class Cells(NamedTuple):
    """A synthetic raw volume, with its true boundaries and cells."""

    raw: NDArray[np.uint8]
    boundaries: NDArray[np.uint8]  # 1 on a membrane, else 0
    cells: NDArray[np.uint16]  # a number for each cell, and 0 on a membrane


def make_cells(seed: int = 0, shape: Shape = SHAPE) -> Cells:
    rng = np.random.default_rng(seed)
    return _stained(rng, *_tessellate(rng, shape))


def make_neurons(seed: int = 0, shape: Shape = (128, 112, 112)) -> Cells:
    """Draw one section of cells out along z, into winding tubes. Their labels touch."""
    rng, margin = np.random.default_rng(seed), 40
    section = _tessellate(rng, (1, shape[1] + 2 * margin, shape[2] + 2 * margin))
    y, x = (
        np.rint(axis + margin + 7 * noise(rng, shape, 56) + noise(rng, shape, 16)).astype(int)
        for axis in np.indices(shape, sparse=True)[1:]
    )
    gap, shade, owner = section[0][0, y, x], section[1][0, y, x], section[2][0, y, x]
    return _stained(rng, gap, shade, owner)._replace(cells=owner)


def _stained(
    rng: np.random.Generator, gap: Field, shade: Field, owner: NDArray[np.uint16]
) -> Cells:
    shape = gap.shape
    membrane = np.exp(-0.5 * (gap / _MEMBRANE_WIDTH) ** 2)
    # Faint membranes and dark organelles: no threshold on brightness finds the boundaries.
    stain = np.clip(75 + 22 * noise(rng, shape, 10), 25, None)
    organelles = np.clip(3 * (noise(rng, shape, 5) - 1.0), 0, 1) * np.clip(gap / 4 - 1.2, 0, 1)
    raw = 150 + 40 * shade - stain * membrane - 85 * organelles
    raw += 12 * noise(rng, shape, 48) + 10 * noise(rng, shape, 2)
    raw += 14 * rng.standard_normal(shape, np.float32)
    between = gap < _MEMBRANE_WIDTH
    return Cells(np.clip(raw, 0, 255).astype(np.uint8), between.astype(np.uint8), owner * ~between)


def _tessellate(rng: np.random.Generator, shape: Shape) -> tuple[Field, Field, NDArray[np.uint16]]:
    """Divide the volume into warped Voronoi cells.

    Returns how much nearer each voxel is to its own centre than to the next, and its cell's shade
    and number.
    """
    counts = [size // _CELL_SPACING + 3 for size in shape]
    lattice = np.indices(counts).reshape(3, -1).T - 1
    centres = ((lattice + rng.random(lattice.shape)) * _CELL_SPACING).astype(np.float32)
    places = np.indices(shape, np.float32)
    for axis in places:
        axis += 3.5 * noise(rng, shape, 24)

    nearest, second = np.full((2, *shape), np.inf, np.float32)
    owner = np.zeros(shape, np.uint16)
    reach = _CELL_SPACING + 8  # a centre further off than this is all but never the nearest
    for number, centre in enumerate(centres, 1):
        box = tuple(slice(max(int(c) - reach, 0), max(int(c) + reach, 0)) for c in centre)
        squared = sum((axis[box] - c) ** 2 for axis, c in zip(places, centre, strict=True))
        owner[box][squared < nearest[box]] = number
        np.minimum(second[box], np.maximum(nearest[box], squared), out=second[box])
        np.minimum(nearest[box], squared, out=nearest[box])
    gap = np.sqrt(np.minimum(second, 1e6)) - np.sqrt(np.minimum(nearest, 1e4))
    return gap, np.append(0, rng.random(len(centres))).astype(np.float32)[owner], owner


def noise(rng: np.random.Generator, shape: tuple[int, ...], grain: int) -> Field:
    """Smooth noise of unit variance, whose features are about `grain` voxels wide."""
    field = rng.standard_normal([size // grain + 2 for size in shape], np.float32)
    for axis, size in enumerate(shape):
        below, remainder = np.divmod(np.arange(size), grain)
        angle = (remainder / grain * np.pi / 2).astype(np.float32)
        angle = angle.reshape(-1, *[1] * (len(shape) - 1 - axis))
        # The squares of these weights sum to one, which keeps the variance even.
        field = field.take(below, axis) * np.cos(angle) + field.take(below + 1, axis) * np.sin(
            angle
        )
    return field
