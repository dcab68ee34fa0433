"""A synthetic CT scan of an abdomen, made of warped ellipsoids."""

import numpy as np
from numpy.typing import NDArray

from blockpredict.tools.demo.cells import noise

SPACING, _EXTENT = (5, 2.5, 2.5), np.array([160, 280, 350])  # mm
# In the order of painting: label, Hounsfield units, and centre and radii in mm as z, y, x.
_PARTS = [
    (0, 45, (0, 0, 0), (999, 118, 158)),  # skin
    (0, -100, (0, 0, 0), (999, 112, 152)),  # fat
    (0, 45, (0, 2, 0), (999, 98, 138)),  # muscle
    (0, -90, (0, -4, 0), (999, 84, 126)),
    (0, 30, (0, -42, 62), (70, 30, 40)),  # stomach
    (0, -900, (0, -54, 62), (30, 10, 20)),
    (1, 110, (10, -24, -52), (70, 54, 64)),  # liver
    (2, 45, (4, -28, -64), (20, 18, 20)),  # tumour
    (2, 45, (-6, -40, -20), (15, 13, 13)),
    (3, 190, (-8, 46, -62), (50, 22, 25)),  # kidneys
    (3, 190, (4, 38, 66), (50, 24, 25)),
    (0, 500, (0, 58, 0), (999, 22, 22)),  # spine
]


def make_scan(
    seed: int = 0, spacing: tuple[float, ...] = SPACING
) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    """Return Hounsfield units, and labels: 1 is liver, 2 tumour and 3 kidney."""
    rng, shape = np.random.default_rng(seed), tuple(np.rint(_EXTENT / spacing).astype(int))
    places = [
        (axis + 0.5) * step - extent / 2 + 3 * noise(rng, shape, round(70 / spacing[2]))
        for axis, step, extent in zip(np.indices(shape), spacing, _EXTENT, strict=True)
    ]
    image, labels = np.full(shape, -1000.0), np.zeros(shape, np.uint8)
    for label, value, centre, radii in _PARTS:
        moved = centre + rng.uniform(-5, 5, 3) * bool(label)
        inside = sum(((p - c) / r) ** 2 for p, c, r in zip(places, moved, radii, strict=True)) < 1
        image[inside], labels[inside] = value, label
    return (image + rng.normal(0, 20, shape)).astype(np.int16), labels
