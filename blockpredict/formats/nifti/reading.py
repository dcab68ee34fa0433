"""Reading NIfTI files, with nibabel."""

import functools
import gzip
import math
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.formats.common.mapped import from_mapped_file
from blockpredict.formats.common.range_text import range_attributes
from blockpredict.volumes.array_like import plain
from blockpredict.volumes.metadata import ParsedMetadata
from blockpredict.volumes.stored import Slices, StoredArray

_MOST_UNPACKED_BYTES = 2 << 30
_SIZE_ROUNDING = 1e-3  # relative: some writers round the affine to a few digits
_GEOMETRY = (
    *("sizeof_hdr", "pixdim", "qform_code", "sform_code"),
    *(f"quatern_{part}" for part in "bcd"),
    *(f"{name}_{axis}" for name in ("qoffset", "srow") for axis in "xyz"),
)


def open_file(file: Path, inner: str) -> StoredArray:
    if inner:
        raise VolumeError(f"does not exist: the file holds one array. Give {file}.")
    image: Any = nibabel.load(file)
    proxy, header = image.dataobj, image.header
    shape, dtype = tuple(map(int, proxy.shape[::-1])), proxy.dtype  # x is first, and fastest
    unit = header.get_xyzt_units()[0]
    unit = None if unit == "unknown" else unit
    size = plain(header.get_zooms()[:3][::-1])
    fields: dict[str, Any] = {
        "format": "nifti",
        "axis_names": tuple("xyztccc"[: len(shape)][::-1]),
        "attributes": {
            "voxel_size_in_header": (size, unit),
            "time_in_header": _time_step(header),
            "header_geometry": {name: np.nan_to_num(header[name]).tolist() for name in _GEOMETRY},
            "origin_in_header": _affine(header, unit, min(len(shape), 3)),
            **_own_range(file, header, dtype),
        },
    }
    if file.suffix.lower() == ".gz":
        stored = _from_gzip(file, proxy.offset, shape, dtype, **fields)
    else:
        stored = from_mapped_file(file, proxy.offset, shape, dtype, **fields)
    return _scaled(stored, float(proxy.slope), float(proxy.inter))


def _own_range(file: Path, header: Any, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Parse an output's `descrip`. It counts only with our slope of 0, which means none.

    People save other voxels under a copy of a header, and nibabel and ITK then write a slope.
    """
    if not (found := range_attributes(header["descrip"].item(), dtype)):
        return {}
    with nibabel.openers.ImageOpener(str(file)) as stream:  # a loaded header has lost its slope
        return found if header.from_fileobj(stream)["scl_slope"] == 0 else {}


def _affine(header: Any, unit: str | None, ndim: int) -> ParsedMetadata | None:
    """Parse the sform, or else the qform. Either maps i, j, k to a voxel's centre."""
    if not (header["sform_code"] or header["qform_code"]):
        return None
    source = f"the nifti {'sform' if header['sform_code'] else 'qform'}"
    affine = header.get_best_affine()
    steps, centre = affine[2::-1, 2::-1].T.copy(), affine[2::-1, 3]
    if ndim == 2 and not steps[0].any():
        steps[0] = np.cross(steps[1], steps[2])
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(steps) < 3:
        return ParsedMetadata(source, fault="the affine has no inverse")
    lengths = np.linalg.norm(steps, axis=1)
    direction = steps / lengths[:, np.newaxis]
    agrees = np.allclose(lengths[-ndim:], header.get_zooms()[:3][::-1], _SIZE_ROUNDING, 0)
    offset = np.linalg.solve(direction.T, centre).astype(header["srow_x"].dtype)
    return ParsedMetadata(
        source,
        voxel_size=None if agrees else tuple(plain(lengths.astype(np.float32))),
        offset=tuple(float(str(value)) for value in offset),  # the shortest decimal that fits
        units=unit,
        zyx=True,
        centred=True,
        direction=[tuple(row) for row in (direction.round(8) + 0.0).tolist()],
    )


def _time_step(header: Any) -> tuple[float | None, str | None]:
    """Return the fourth axis' step and unit, unless that is one of frequency or the like."""
    step, unit = plain(header["pixdim"][4]), header.get_xyzt_units()[1]
    if unit == "unknown":
        return step, None
    return (step, unit) if unit.endswith("sec") else (None, None)


def _from_gzip(
    file: Path, start: int, shape: tuple[int, ...], dtype: np.dtype[Any], **fields: Any
) -> StoredArray:
    """Describe a gzipped array. It can't be read in parts, so the first read unpacks all of it."""
    count = math.prod(shape)
    if count * dtype.itemsize > _MOST_UNPACKED_BYTES:
        raise VolumeError(
            "holds over 2 GB, and a .nii.gz file can't be read in parts. "
            "Unpack it with gunzip, and give the .nii file."
        )
    lock = threading.Lock()

    @functools.cache
    def whole() -> np.ndarray:
        return np.frombuffer(gzip.decompress(file.read_bytes()), dtype, count, start).reshape(shape)

    def read(slices: Slices) -> np.ndarray:
        with lock:
            voxels = whole()
        return voxels[slices].copy()

    return StoredArray(shape=shape, dtype=dtype, read=read, close=whole.cache_clear, **fields)


def _scaled(stored: StoredArray, slope: float, intercept: float) -> StoredArray:
    """Apply the header's linear map from stored numbers to the values that they stand for."""
    if (slope, intercept) == (1, 0) or stored.dtype.kind not in "uif":
        return stored
    dtype = np.result_type(stored.dtype, np.float32)

    def read(slices: Slices) -> np.ndarray:
        return (stored.read(slices).astype(np.float64) * slope + intercept).astype(dtype)

    return replace(stored, dtype=dtype, read=read)
