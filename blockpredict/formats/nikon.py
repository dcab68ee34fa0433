"""Reading ND2 files, with nd2."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from blockpredict.errors import VolumeError, import_extra
from blockpredict.formats.common.images import chosen_image, from_acquisition, other_axis_error
from blockpredict.volumes.chunk_cache import ChunkCache
from blockpredict.volumes.stored import Doubt, Slices, StoredArray, shape_of

_FRAME_AXES = ("C", "Y", "X", "S")  # the others are the experiment's loops; S is colour
_EXPORT = "Export it from NIS-Elements as OME-TIFF."
_COLOUR_ORDER = Doubt(
    "is in colour, and programs disagree on whether red or blue is first", "channels"
)


def open_file(file: Path, inner: str) -> StoredArray:
    """Open the stage position whose number is `inner`."""
    reopen = functools.partial(import_extra("nd2", "vendors").ND2File, file)
    handle = reopen()
    try:
        return _open_position(handle, reopen, inner)
    except BaseException:
        handle.close()
        raise


def _open_position(handle: Any, reopen: Callable[[], Any], inner: str) -> StoredArray:
    _check_supported(handle)
    sizes, attributes, dtype = handle.sizes, handle.attributes, handle.dtype
    loops = {axis: length for axis, length in sizes.items() if axis not in _FRAME_AXES}
    position = chosen_image(_position_names(handle), inner)
    frame_shape = (attributes.componentCount, attributes.heightPx, attributes.widthPx)
    is_compressed = attributes.compressionType == "lossless"
    cache = ChunkCache()

    def copy_frames(slices: Slices, frame_at: Callable[[int], np.ndarray]) -> np.ndarray:
        time, channels, depth, rows, columns = slices
        voxels = np.empty(shape_of(slices), dtype)
        for t, z in np.ndindex(voxels.shape[0], voxels.shape[2]):
            place, index = {"P": position, "T": time.start + t, "Z": depth.start + z}, 0
            for axis, length in loops.items():
                index = index * length + place[axis]
            voxels[t, :, z] = frame_at(index)[channels, rows, columns]
        return voxels

    def decoded(index: int) -> np.ndarray:
        try:
            return cache.get(index, lambda: _frame(handle, frame_shape, index))
        except zlib.error as error:
            raise ValueError(f"frame {index} is damaged: {error}") from error

    def read(slices: Slices) -> np.ndarray:
        if is_compressed:
            return copy_frames(slices, decoded)
        # A map that stayed open would keep its pages, and crash once the file is cut short.
        with reopen() as mapped:
            return copy_frames(slices, functools.partial(_frame, mapped, frame_shape))

    return from_acquisition(
        (sizes.get("T", 1), frame_shape[0], sizes.get("Z", 1), *frame_shape[1:]),
        read,
        _voxel_size(handle),
        chunks=(1, frame_shape[0], 1, *frame_shape[1:]) if is_compressed else None,
        format="nd2",
        dtype=dtype,
        seconds=_time_step(handle),
        doubts=(_COLOUR_ORDER,) * ("S" in sizes),
        close=handle.close,
    )


def _check_supported(handle: Any) -> None:
    if handle.is_legacy or handle.attributes.compressionType == "lossy":
        raise VolumeError(f"is in the old JPEG 2000 format, or has lossy compression. {_EXPORT}")
    if "S" in handle.sizes and "C" in handle.sizes:
        raise VolumeError(f"has several channels that are each in colour. {_EXPORT}")
    for axis, length in handle.sizes.items():
        if axis not in (*_FRAME_AXES, "P", "T", "Z"):
            raise other_axis_error("a custom loop", length, _EXPORT)


def _position_names(handle: Any) -> list[str]:
    loop = next((loop for loop in handle.experiment if loop.type == "XYPosLoop"), None)
    names = [point.name for point in loop.parameters.points] if loop else [None]
    return [name or "no name" for name in names]


def _frame(handle: Any, shape: tuple[int, ...], index: int) -> np.ndarray:
    """Return a frame as c, y, x. It is valid only while the file is open."""
    frame: np.ndarray = handle.read_frame(index)
    # A stored frame is a read-only view. For an absent one the library makes new zeros.
    if frame.flags.writeable and not frame.any():
        raise ValueError(f"the file has no frame {index}; the acquisition may have been stopped")
    return (np.moveaxis(frame, -1, 0) if "S" in handle.sizes else frame).reshape(shape)


def _time_step(handle: Any) -> float | None:
    """Return it in seconds, if all of the experiment has one step."""
    steps = {
        period.periodDiff.avg or period.periodMs  # as measured, else as asked for
        for loop in handle.experiment
        if loop.type in ("TimeLoop", "NETimeLoop")
        for period in getattr(loop.parameters, "periods", [loop.parameters])
    }
    return steps.pop() / 1000 if len(steps) == 1 else None


def _voxel_size(handle: Any) -> list[float]:
    """Return it in micrometres. The library's own `voxel_size` has 1 where the file has none."""
    volume = handle.metadata.channels[0].volume
    sizes = zip(volume.axesCalibration, volume.axesCalibrated, strict=True)
    return [size if is_known else 0.0 for size, is_known in sizes][::-1]
