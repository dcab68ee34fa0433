"""Reading MRC files. The header's layout is mrcfile's, but its id and stamp are not required."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mrcfile.dtypes import HEADER_DTYPE
from mrcfile.utils import data_dtype_from_header, data_shape_from_header

from blockpredict.errors import VolumeError
from blockpredict.formats.common.mapped import from_mapped_file
from blockpredict.formats.common.range_text import range_attributes
from blockpredict.geometry.units import exact
from blockpredict.volumes.array_like import plain
from blockpredict.volumes.metadata import ParsedMetadata
from blockpredict.volumes.stored import Slices, StoredArray

_IMOD_STAMP, _IMOD_STAMP_BYTE = 1146047817, 152  # its flags follow
_SIGNED_BYTES, _STANDARD_ORIGIN = 1, 4  # among those flags
_MRC_2014 = range(20140, 30000)
_GEOMETRY = ("nxstart", "nystart", "nzstart", "mx", "my", "mz", "cella", "cellb", "ispg", "origin")


def open_file(file: Path, inner: str) -> StoredArray:
    if inner:
        raise VolumeError(f"does not exist: the file holds one array. Give {file}.")
    header = _header(file)
    shape = tuple(map(int, data_shape_from_header(header)))
    order = [int(header[name]) for name in ("maps", "mapr", "mapc")]
    if sorted(order) != [1, 2, 3] or len(shape) == 2:
        order = [3, 2, 1]
    names, size = ["xyz"[axis - 1] for axis in order], _voxel_size(header)
    dtype = data_dtype_from_header(header)
    stored = from_mapped_file(
        file,
        header.nbytes + int(header.nsymbt),
        shape,
        dtype,
        format="mrc",
        axis_names=("t", *names)[-len(shape) :],
        attributes={
            "voxel_size_in_header": (size[-len(shape) :], "angstrom"),
            "origin_in_header": _origin(header, names, size),
            "header_geometry": dict(zip(("maps", "mapr", "mapc"), order, strict=True))
            | {name: np.nan_to_num(header[name].tolist()).tolist() for name in _GEOMETRY},
            # A program that copies the labels to other voxels adds one of its own.
            **range_attributes(header.label[0] if header.nlabl == 1 else b"", dtype),
        },
    )
    return _as_bytes(stored, header) if stored.dtype == np.int8 else stored


def _header(file: Path) -> Any:
    """Read the header in the byte order that makes its counts small. Stamps are often wrong."""
    with file.open("rb") as stream:
        raw = stream.read(HEADER_DTYPE.itemsize)
    order = min("<>", key=lambda order: np.frombuffer(raw, f"{order}u4", 4).sum())
    header = np.frombuffer(raw, HEADER_DTYPE.newbyteorder(order)).reshape(()).view(np.recarray)
    if min(header.nx, header.ny, header.nz) < 1 or header.nsymbt < 0:
        raise ValueError("its first bytes are no MRC header")
    return header


def _imod_flags(header: Any) -> int | None:
    stamp, flags = np.frombuffer(header.tobytes(), header.dtype["mode"], 2, _IMOD_STAMP_BYTE)
    return int(flags) if stamp == _IMOD_STAMP else None


def _voxel_size(header: Any) -> list[float]:
    """Return the size in z, y, x, or [] if the header has none."""
    rows = [(header.cella[axis], header[f"m{axis}"]) for axis in "zyx"]
    sizes = [plain(np.float32(length / count)) if count else 0.0 for length, count in rows]
    return sizes if any(sizes) else []


def _origin(header: Any, names: list[str], size: list[float]) -> ParsedMetadata | None:
    """Parse `origin`, or if that is 0, the numbers of the first section, row and column."""
    source, corner = "origin", [plain(header.origin[axis]) for axis in "zyx"]
    flags = _imod_flags(header)
    if flags is not None and not (flags & _STANDARD_ORIGIN or int(header.nversion) in _MRC_2014):
        corner = [0 - value for value in corner]  # IMOD once stored it with the other sign
    if not any(corner) and size:
        starts = dict(zip(names, (header.nzstart, header.nystart, header.nxstart), strict=True))
        pairs = zip("zyx", size, strict=True)
        source, corner = "nxstart", [float(int(starts[axis]) * exact(side)) for axis, side in pairs]
    if not (size and any(corner) and np.isfinite(corner).all()):
        return None
    return ParsedMetadata(
        f"the mrc {source}", offset=tuple(corner), units="angstrom", zyx=True, disputed_offset=True
    )


def _as_bytes(signed: StoredArray, header: Any) -> StoredArray:
    """Interpret mode 0. Before MRC2014 it was often unsigned."""
    flags = _imod_flags(header)
    *leading, rows, columns = signed.shape
    middle = (*(slice(n // 2, n // 2 + 1) for n in leading), slice(0, rows), slice(0, columns))
    if flags is not None and flags & _SIGNED_BYTES:
        # With no negative value, they are another program's labels that IMOD has only copied.
        is_lower = bool(header.dmin < 0 or signed.read(middle).min() < 0)
        return replace(signed, attributes={**signed.attributes, "bytes_are_128_lower": is_lower})
    if flags is None and (int(header.nversion) in _MRC_2014 or header.dmin < 0):
        return signed
    if flags is not None or header.dmax > 127:
        return replace(
            signed, dtype=np.dtype("uint8"), read=lambda slices: signed.read(slices).view("uint8")
        )

    def read_if_clear(slices: Slices) -> np.ndarray:
        values = signed.read(slices)
        if (values < 0).any():
            raise VolumeError(
                "has bytes above 127, and does not say whether they are signed. Set the header's "
                "dmin and dmax to the true range, as IMOD's `alterheader` does, or read the file "
                "with a `factory` in place of `path`."
            )
        return values

    read_if_clear(middle)
    return replace(signed, read=read_if_clear)
