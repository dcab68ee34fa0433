"""Reading Imaris files: HDF5, with a padded dataset for each level, time point and channel."""

import itertools
import math
import re
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import h5py
import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.formats.hdf5 import check_filters, checked_files, listed, open_hdf5
from blockpredict.volumes.folders import choose_among
from blockpredict.volumes.stored import ArrayFiles, Slices, StoredArray, shape_of


def open_file(file: Path, inner: str) -> StoredArray:
    """Open the level whose number is `inner`, or else the finest, as t, c, z, y, x."""
    handle = open_hdf5(file)
    try:
        return _open_level(handle, *_image_and_level(handle, inner))
    except BaseException:
        handle.close()
        raise


def _image_and_level(handle: h5py.File, inner: str) -> tuple[str, str]:
    """Split a path like `DataSet1/2`. The first image is `DataSet`, with no number."""
    if chosen := re.fullmatch(r"DataSet(\d*)(?:/(.*))?", inner):
        return chosen[1], chosen[2] or "0"
    images = [name for name in handle if re.fullmatch(r"DataSet\d*", name)]
    if len(images) > 1 and not inner:
        raise VolumeError(f"holds {len(images)} images. {choose_among(images)}")
    return "", inner or "0"


def _open_level(handle: h5py.File, image: str, number: str) -> StoredArray:
    levels = _count(handle.get(f"DataSet{image}", ()), "ResolutionLevel")
    if not levels:
        raise VolumeError("holds no Imaris image. Save it in the format of Imaris 5.5 or later.")
    if number not in map(str, range(levels)):
        raise VolumeError(
            f"does not exist. Give the file alone, or add a level from /0 to /{levels - 1}."
        )
    level = handle[f"DataSet{image}/ResolutionLevel {number}"]
    inner = f"DataSet{image}/" if image else ""
    first = level["TimePoint 0/Channel 0"]
    size, dtype, chunks = _size(first), first["Data"].dtype, first["Data"].chunks
    check_filters(first["Data"])
    datasets: dict[tuple[int, int], h5py.Dataset] = {}  # each has a cache while it is open
    channels = _count(level["TimePoint 0"], "Channel")

    def dataset(time: int, channel: int) -> h5py.Dataset:
        if (found := datasets.get((time, channel))) is None:
            group = level[f"TimePoint {time}/Channel {channel}"]
            found = group["Data"]
            fits = all(a >= b for a, b in zip(found.shape, size, strict=True))
            if not fits or (_size(group), found.dtype) != (size, dtype):
                raise ValueError(f"{group.name} is not {dtype} of shape {list(size)}")
            if len(datasets) >= channels:
                datasets.clear()
            datasets[time, channel] = found
        return found

    def read(slices: Slices) -> np.ndarray:
        voxels = np.empty(shape_of(slices), dtype)
        for t, c in itertools.product(*map(range, voxels.shape[:2])):
            voxels[t, c] = dataset(slices[0].start + t, slices[1].start + c)[slices[2:]]
        return voxels

    def list_files() -> ArrayFiles | None:
        every = itertools.starmap(dataset, np.ndindex(_count(level, "TimePoint"), channels))
        return listed({file for each in every for file in checked_files(each, handle, set())})

    return StoredArray(
        format="imaris",
        shape=(_count(level, "TimePoint"), channels, *size),
        dtype=dtype,
        read=read,
        list_files=list_files,
        chunks=chunks and (1, 1, *chunks),
        axis_names=tuple("tczyx"),
        attributes={
            "voxel_size_in_header": _voxel_size(handle, image, size),
            "time_in_header": (_seconds(handle.get(f"DataSetInfo{image}/TimeInfo")), "s"),
        },
        levels=lambda: [f"{handle.filename}/{inner}{n}" for n in range(1, levels)],
        close=handle.close,
    )


def _count(group: h5py.Group, kind: str) -> int:
    return sum(name.startswith(f"{kind} ") for name in group)


def _text(group: h5py.Group, name: str) -> str:
    """Return an attribute. Imaris stores every one as an array of characters."""
    value = group.attrs[name]
    if isinstance(value, np.ndarray) and value.dtype.kind == "S":
        value = value.tobytes()
    if isinstance(value, bytes):
        value = value.replace("µ".encode(), b"u").decode("latin-1")
    return str(value).strip("\0 ")


def _size(channel: h5py.Group) -> tuple[int, ...]:
    """Return the image's shape. Its dataset is padded to whole chunks."""
    return tuple(int(_text(channel, f"ImageSize{axis}")) for axis in "ZYX")


def _seconds(info: h5py.Group | None) -> list[float]:
    """Return the time of each time point after the first one's, or [] if they are unknown."""
    if info is None:
        return []
    count = sum(bool(re.fullmatch(r"TimePoint\d+", name)) for name in info.attrs)
    try:
        times = [datetime.fromisoformat(_text(info, f"TimePoint{n + 1}")) for n in range(count)]
    except (KeyError, ValueError):
        return []
    return [(time - times[0]).total_seconds() for time in times]


def _voxel_size(
    handle: h5py.File, number: str, size: tuple[int, ...]
) -> tuple[list[float], str | None]:
    """Return the voxel size of the level with this shape, and its unit; or [] if there is none."""
    image = handle.get(f"DataSetInfo{number}/Image")
    finest = _size(handle[f"DataSet{number}/ResolutionLevel 0/TimePoint 0/Channel 0"])
    if image is None or "ExtMax0" not in image.attrs:
        return [], None
    sizes = []
    for axis, fine, coarse in zip("210", finest, size, strict=True):
        extent = Fraction(_text(image, f"ExtMax{axis}")) - Fraction(_text(image, f"ExtMin{axis}"))
        factor = 2 ** round(math.log2(fine / coarse))
        is_binned = abs(coarse * factor - fine) < factor  # an odd length is rounded
        sizes.append(float(extent * factor / fine if is_binned else extent / coarse))
    return sizes, _text(image, "Unit") if "Unit" in image.attrs else "um"
