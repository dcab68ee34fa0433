"""Synthetic affinities of bundles of neurites that run through the whole volume."""

import itertools
from pathlib import Path

import numpy as np
import zarr
from scipy import ndimage
from scipy.spatial import KDTree

SIDE = 216  # of the pattern that is repeated. It is no multiple of a block's.
_DIAMETER = 36
SEGMENT = {
    "method": "agglomerate",
    "threshold": 0.5,
    "neighborhood": (-np.eye(3, dtype=int)).tolist(),
}


def pattern() -> np.ndarray:
    """Return the noisy affinities of winding tubes, half along z and half along x, that wrap."""
    rng = np.random.default_rng(0)

    def noise(blur: float) -> np.ndarray:
        spectrum = np.fft.rfftn(rng.standard_normal((SIDE,) * 3, np.float32))
        field = np.fft.irfftn(ndimage.fourier_gaussian(spectrum, blur, SIDE))
        return (field / field.std()).astype(np.float32)

    centres = KDTree(rng.random(((SIDE // _DIAMETER) ** 2, 2)) * SIDE, boxsize=SIDE)
    section = centres.query(np.indices((SIDE, SIDE)).reshape(2, -1).T)[1].reshape(SIDE, SIDE)
    z, y, x = ((at + 6 * noise(16)).astype(np.int16) % SIDE for at in np.ogrid[:SIDE, :SIDE, :SIDE])
    tubes = np.where(y < SIDE // 2, section[y, x], section[y, z] + section.size)
    inside = ndimage.minimum_filter(tubes, 2, mode="wrap") == ndimage.maximum_filter(
        tubes, 2, mode="wrap"
    )
    affinities = []
    for axis in range(3):
        joined = (inside & np.roll(inside, 1, axis)).astype(np.float32)
        logits = 8 * (ndimage.gaussian_filter(joined, 0.7, mode="wrap") - 0.6) + noise(3)
        affinities.append((255 / (1 + np.exp(-logits))).astype(np.uint8))
    return np.stack(affinities)


def write_volume(path: Path, affinities: np.ndarray, counts: tuple[int, int, int]) -> Path:
    """Store the pattern so many times along z, y and x. Its chunks are links to the same files."""
    shape, half = (len(affinities), *(SIDE * n for n in counts)), SIDE // 2
    array = zarr.create_array(
        str(path),
        shape=shape,
        dtype="uint8",
        chunks=(shape[0], half, half, half),
        dimension_names=list("czyx"),
    )
    array[:, :SIDE, :SIDE, :SIDE] = affinities
    for cell in itertools.product(*(range(2 * n) for n in counts)):
        if not (file := path.joinpath("c/0", *map(str, cell))).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.hardlink_to(path.joinpath("c/0", *(str(n % 2) for n in cell)))
    return path
