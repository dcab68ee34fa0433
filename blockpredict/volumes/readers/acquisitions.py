"""What the files of microscope vendors have in common: images of t, c, z, y, x."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.volumes.stored import Slices, StoredArray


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
