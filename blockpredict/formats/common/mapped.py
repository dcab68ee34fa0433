"""Reading an uncompressed array that lies in one piece of a file."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from blockpredict.volumes.stored import Slices, StoredArray


def from_mapped_file(
    file: Path,
    start: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    order: Literal["C", "F"] = "C",
    **fields: Any,
) -> StoredArray:
    """Describe the array that begins at byte `start`. A file too short for it raises."""

    def mapped() -> np.ndarray:
        # A map that stayed open would keep its pages, and crash once the file is cut short.
        return np.memmap(file, dtype, "r", start, shape, order)

    def read(slices: Slices) -> np.ndarray:
        return np.array(mapped()[slices], order="C")

    mapped()
    return StoredArray(shape=shape, dtype=dtype, read=read, **fields)
