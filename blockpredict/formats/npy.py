"""Reading numpy's `.npy` files."""

from pathlib import Path

import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.formats.common.mapped import from_mapped_file
from blockpredict.volumes.stored import StoredArray


def open_file(file: Path, inner: str) -> StoredArray:
    if inner:
        raise VolumeError(f"does not exist: the file holds one array. Give {file}.")
    array = np.lib.format.open_memmap(file, "r")
    return from_mapped_file(
        file,
        array.offset,
        array.shape,
        array.dtype,
        "F" if np.isfortran(array) else "C",
        format="npy",
    )
