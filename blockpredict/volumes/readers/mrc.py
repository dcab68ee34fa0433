"""Reading MRC files, with mrcfile."""

from pathlib import Path
from typing import Any

import mrcfile
import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.volumes.readers.array_like import plain
from blockpredict.volumes.readers.mapped import from_mapped_file
from blockpredict.volumes.stored import StoredArray

_IMOD_STAMP, _IMOD_STAMP_BYTE = 1146047817, 152  # its flags follow; the lowest means signed bytes
_MRC_2014 = range(20140, 30000)


def open_file(file: Path, inner: str) -> StoredArray:
    if inner:
        raise VolumeError(f"does not exist: the file holds one array. Give {file}.")
    with mrcfile.mmap(file, "r") as mrc:
        header = mrc.header.copy()
        start, shape, dtype = mrc.data.offset, mrc.data.shape, mrc.data.dtype
    warnings: tuple[str, ...] = ()
    if dtype == np.int8:
        dtype, warnings = _byte_type(header)
    order = [int(header[name]) for name in ("maps", "mapr", "mapc")]
    if sorted(order) != [1, 2, 3] or len(shape) == 2:
        order = [3, 2, 1]
    return from_mapped_file(
        file,
        start,
        shape,
        dtype,
        format="mrc",
        axis_names=("t", *("xyz"[axis - 1] for axis in order))[-len(shape) :],
        attributes={"voxel_size_in_header": (_voxel_size(header)[-len(shape) :], "angstrom")},
        warnings=warnings,
    )


def _voxel_size(header: Any) -> list[float]:
    """Return the size in z, y, x, or [] if the header has none."""
    rows = [(header.cella[axis], header[f"m{axis}"]) for axis in "zyx"]
    sizes = [plain(np.float32(length / count)) if count else 0.0 for length, count in rows]
    return sizes if any(sizes) else []


def _byte_type(header: Any) -> tuple[np.dtype[Any], tuple[str, ...]]:
    """Return the type of mode 0, and any warning. Before MRC2014 it was often unsigned."""
    stamp, flags = np.frombuffer(header.tobytes(), header.mode.dtype, 2, _IMOD_STAMP_BYTE)
    if stamp == _IMOD_STAMP:
        return np.dtype("int8" if flags & 1 else "uint8"), ()
    if int(header.nversion) in _MRC_2014 or header.dmin < 0:
        return np.dtype("int8"), ()
    if header.dmax > 127:
        return np.dtype("uint8"), ()
    warning = "does not say whether its bytes are signed, and is read as int8. Check the preview"
    return np.dtype("int8"), (warning,)
