"""A synthetic fluorescence image of cultured cells, many of which touch."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from blockpredict.tools.demo.cells import noise

DIAMETER = 18  # pixels


def make_culture(seed: int = 0, side: int = 512) -> tuple[NDArray[np.uint16], NDArray[np.uint16]]:
    """Return the channels for cytoplasm, nuclei and a marker that some cells have; and labels."""
    rng, shape = np.random.default_rng(seed), (side, side)
    lattice = np.indices([side // DIAMETER] * 2).reshape(2, -1).T
    centres = (lattice + rng.uniform(0.25, 0.75, lattice.shape)) * DIAMETER
    centres = centres[noise(rng, shape, 48)[*centres.astype(int).T] > -0.3]  # in colonies
    places = np.stack([axis + 1.2 * noise(rng, shape, 14) for axis in np.indices(shape)], -1)
    distances, neighbours = KDTree(centres).query(places, 2)
    nearest, second, owner = distances[..., 0], distances[..., 1], neighbours[..., 0]
    radius, stain, marker = rng.random((3, len(centres)))[:, owner]
    depth = np.minimum((0.42 + 0.22 * radius) * DIAMETER - nearest, (second - nearest) / 2 + 0.6)
    body = np.clip(depth / 2.5, 0, 1) * (1 + 0.12 * noise(rng, shape, 3))
    nucleus = np.clip((4.5 + radius - nearest) / 2, 0, 1)
    light = [(1 + stain) * body * (1 - 0.3 * nucleus), 2 * nucleus, (0.1 + (marker > 0.7)) * body]
    image = 20 * rng.poisson(5 + 30 * np.stack(light))
    return image.astype(np.uint16), ((owner + 1) * (depth > 0)).astype(np.uint16)
