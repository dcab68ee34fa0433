"""What image files have in common: several images, the axes t, c, z, y, x, and palettes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.volumes.folders import choose_among
from blockpredict.volumes.stored import Doubt, Slices, StoredArray


def other_axis_error(name: str, length: int, fix: str) -> VolumeError:
    return VolumeError(
        f"has {length} steps along {name}, which is not time, channel, z, y or x. {fix}"
    )


def from_acquisition(
    shape: tuple[int, ...],
    read: Callable[[Slices], np.ndarray],
    micrometres: Sequence[float],
    chunks: tuple[int, ...] | None = None,
    seconds: float | None = None,
    **fields: Any,
) -> StoredArray:
    """Describe a t, c, z, y, x image. One with a single section is 2D.

    `micrometres` is the voxel size in z, y, x, with 0 where the file has none.
    `seconds` is the time step.
    """
    kept = [0, 1, 3, 4] if shape[2] == 1 else [0, 1, 2, 3, 4]
    # Converting from metres leaves noise in the last digits.
    size = [float(f"{abs(micrometres[axis - 2]):.12g}") for axis in kept[2:]]

    def read_section(slices: Slices) -> np.ndarray:
        return read((*slices[:2], slice(0, 1), *slices[2:]))[:, :, 0]

    return StoredArray(
        shape=tuple(shape[axis] for axis in kept),
        read=read_section if shape[2] == 1 else read,
        chunks=chunks and tuple(chunks[axis] for axis in kept),
        axis_names=tuple("tczyx"[axis] for axis in kept),
        attributes={
            "voxel_size_in_header": (size if any(size) else [], "um"),
            "time_in_header": (seconds and float(f"{seconds:.12g}"), "s"),
        },
        **fields,
    )


def chosen_image(descriptions: list[str], inner: str) -> int:
    """Return the number of the image that the end of a path, `inner`, chooses in a file."""
    if not descriptions:
        raise VolumeError("holds no image. Give another file.")
    if not inner and len(descriptions) == 1:
        return 0
    if inner.isdecimal() and int(inner) < len(descriptions):
        return int(inner)
    names = [f"{index} ({text})" for index, text in enumerate(descriptions)]
    if inner:
        raise VolumeError(f"does not exist. The file holds the images: {', '.join(names[:20])}.")
    raise VolumeError(f"holds {len(names)} images. {choose_among(names)}")


def palette_doubts(colours: np.ndarray) -> tuple[Doubt, ...]:
    """Return a doubt unless each row of red, green and blue is the grey of its own index."""
    if (colours == np.arange(len(colours))[:, np.newaxis]).all():
        return ()
    return (Doubt("has a palette, so its values are indices and not colours", "normalize"),)
