"""Reading LIF files. liffile finds an image and its bytes, which are never compressed."""

from pathlib import Path
from typing import Any

import numpy as np

from blockpredict.errors import VolumeError, import_extra
from blockpredict.formats.common.images import chosen_image, from_acquisition, other_axis_error
from blockpredict.volumes.stored import Slices, StoredArray

_AXES = {"4": "t", "3": "z", "2": "y", "1": "x"}  # by `DimID`
_OTHER_AXES = {"5": "emission", "6": "rotation", "9": "excitation", "10": "the tiles of a mosaic"}
_BLUE_GREEN_RED = ["3", "2", "1"]  # as `ChannelTag`


def open_file(file: Path, inner: str) -> StoredArray:
    """Open the image whose number is `inner`."""
    with import_extra("liffile", "vendors").LifFile(file) as lif:
        images = list(lif.images)
        image = images[chosen_image([each.path for each in images], inner)]
        description = image.xml_element.find("Data/Image/ImageDescription")
        if description is None or image.is_flim:
            raise VolumeError("holds photon counts, not an image. Choose another of the file's.")
        dtype, start, length = image.dtype, image.memory_block.offset, image.memory_block.size
    axes, channels = _axes(description), _channel_starts(description)
    shape = tuple(int(axes[axis]["NumberOfElements"]) if axis in axes else 1 for axis in "tzyx")
    strides = tuple(int(axes[axis]["BytesInc"]) if axis in axes else 0 for axis in "tzyx")

    def mapped() -> list[np.ndarray]:
        # A map that stayed open would keep its pages, and crash once the file is cut short.
        block = np.memmap(file, np.uint8, "r", start, length)
        return [np.ndarray(shape, dtype, block, first, strides) for first in channels]

    def read(slices: Slices) -> np.ndarray:
        return np.stack([each[slices[0], *slices[2:]] for each in mapped()[slices[1]]], axis=1)

    span = sum((steps - 1) * stride for steps, stride in zip(shape, strides, strict=True))
    if max(channels) + span + dtype.itemsize > min(length, file.stat().st_size - start):
        raise VolumeError("has too few bytes for its image. Copy or save the file again.")
    return from_acquisition(
        (shape[0], len(channels), *shape[1:]),
        read,
        [_step(axes.get(axis), "m") * 1e6 for axis in "zyx"],
        seconds=_step(axes.get("t"), "s"),
        format="lif",
        dtype=dtype,
    )


def _axes(description: Any) -> dict[str, dict[str, str]]:
    """Return the attributes of each axis that has more than one step."""
    axes = {}
    for axis in description.iterfind("Dimensions/DimensionDescription"):
        kind, steps = axis.get("DimID"), int(axis.get("NumberOfElements"))
        if steps > 1 and (kind not in _AXES or _AXES[kind] in axes):
            name = _OTHER_AXES.get(kind, f"dimension {kind}")
            raise other_axis_error(name, steps, "Merge them in LAS X, or save one of them.")
        if steps > 1:
            axes[_AXES[kind]] = axis.attrib
    return axes


def _channel_starts(description: Any) -> list[int]:
    """Return the first byte of each channel. Colours come as red, green, blue."""
    found = description.iterfind("Channels/ChannelDescription")
    channels = sorted((int(each.get("BytesInc")), each.get("ChannelTag")) for each in found)
    starts = [start for start, _ in channels]
    return starts[::-1] if [tag for _, tag in channels] == _BLUE_GREEN_RED else starts


def _step(axis: dict[str, str] | None, unit: str) -> float:
    """Return it, or 0 unless it is in `unit`. `Length` runs from the first centre to the last."""
    if not axis or axis.get("Unit") != unit:
        return 0.0
    return float(axis["Length"]) / (int(axis["NumberOfElements"]) - 1)
