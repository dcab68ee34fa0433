"""Reading CZI files, with pylibCZIrw."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from blockpredict.errors import VolumeError, import_extra
from blockpredict.formats.common.images import chosen_image, from_acquisition, other_axis_error
from blockpredict.volumes.stored import CACHE_BYTES, Slices, StoredArray, shape_of

# The dtype, and the number of colours.
_PIXEL_TYPES = {
    "Gray8": ("uint8", 1),
    "Gray16": ("uint16", 1),
    "Gray32Float": ("float32", 1),
    "Bgr24": ("uint8", 3),
    "Bgr48": ("uint16", 3),
    "Bgr96Float": ("float32", 3),
}
_OTHER_AXES = {"R": "rotation", "I": "illumination", "H": "phase", "V": "view", "B": "block"}
_AXES = ("T", "C", "Z", *_OTHER_AXES)
_TIME_STEP = "Metadata/Information/Image/Dimensions/T/Positions/Interval/Increment"


@dataclass
class _Scene:
    """A scene's tiles at full resolution. The file's own totals are over all of its scenes."""

    planes: set[tuple[int, ...]] = field(default_factory=set)  # a number for each of `_AXES`
    boxes: set[tuple[int, int, int, int]] = field(default_factory=set)  # y, x, height, width
    pixel_types: set[str] = field(default_factory=set)

    @property
    def corner(self) -> list[int]:
        return [min(box[axis] for box in self.boxes) for axis in (0, 1)]

    @property
    def size(self) -> list[int]:
        return [
            max(box[axis] + box[axis + 2] for box in self.boxes) - begin
            for axis, begin in enumerate(self.corner)
        ]


def open_file(file: Path, inner: str) -> StoredArray:
    """Open the scene whose number is `inner`. Its tiles are put together as they are read."""
    czi = import_extra("pylibCZIrw.czi", "vendors")
    reader = czi.CziReader(str(file), cache_options=czi.CacheOptions(max_memory_usage=CACHE_BYTES))
    try:
        scenes = sorted(_scenes(reader).items())
        number = chosen_image([f"sections of {scene.size}" for _, scene in scenes], inner)
        return _open_scene(reader, *scenes[number])
    except BaseException:
        reader.close()
        raise


def _scenes(reader: Any) -> dict[int | None, _Scene]:
    scenes: dict[int | None, _Scene] = defaultdict(_Scene)

    def add(_: int, tile: Any) -> bool:
        place, box = tile.coordinate.to_dict(), tile.logicalRect
        scene = scenes[place.get("S")]
        scene.planes.add(tuple(place.get(axis, 0) for axis in _AXES))
        scene.boxes.add((box.y, box.x, box.h, box.w))
        scene.pixel_types.add(tile.pixelType.name)
        return True

    reader.enumerate_subblocks_subset(add, only_layer0=True)
    return scenes


def _open_scene(reader: Any, index: int | None, scene: _Scene) -> StoredArray:
    ranges = [range(min(found), max(found) + 1) for found in zip(*scene.planes, strict=True)]
    for name, steps in zip(_OTHER_AXES.values(), ranges[3:], strict=True):
        if len(steps) > 1:
            raise other_axis_error(name, len(steps), "Process them in ZEN, or save one of them.")
    pixel_type, *others = sorted(scene.pixel_types)
    if others or pixel_type not in _PIXEL_TYPES:
        raise VolumeError(
            f"has pixels of type {' and '.join([pixel_type, *others])}. Convert all channels to "
            f"one of {', '.join(_PIXEL_TYPES)} in ZEN."
        )
    dtype, colours = _PIXEL_TYPES[pixel_type]
    top, left = scene.corner
    firsts = [steps.start for steps in ranges]

    def read(slices: Slices) -> np.ndarray:
        time, channels, depth, rows, columns = slices
        voxels = np.empty(shape_of(slices), dtype)
        box = (left + columns.start, top + rows.start, voxels.shape[4], voxels.shape[3])
        for t, z in np.ndindex(voxels.shape[0], voxels.shape[2]):
            for c in range(channels.start, channels.stop):
                channel, colour = divmod(c, colours)
                if c == channels.start or colour == 0:
                    pixels = read_plane((time.start + t, channel, depth.start + z), box)
                voxels[t, c - channels.start, z] = pixels[..., -1 - colour]  # blue is stored first
        return voxels

    def read_plane(place: tuple[int, int, int], box: tuple[int, ...]) -> Any:
        steps = zip_longest(firsts, place, fillvalue=0)
        numbers = tuple(first + step for first, step in steps)
        if numbers not in scene.planes:  # the library would give zeros
            raise ValueError(f"the file has no plane at t, c, z = {list(place)}")
        return reader.read(box, dict(zip(_AXES, numbers, strict=True)), index, None, pixel_type)

    times, channels, depth = map(len, ranges[:3])
    missing = times * channels * depth - len(scene.planes)
    warning = f"lacks {missing} of its planes, and a block that needs one will fail"
    metadata = ElementTree.fromstring(reader.raw_metadata)
    return from_acquisition(
        (times, channels * colours, depth, *scene.size),
        read,
        _voxel_size(metadata),
        chunks=(1, colours, 1, *max(box[2:] for box in scene.boxes)),
        seconds=float(metadata.findtext(_TIME_STEP) or 0),
        format="czi",
        dtype=np.dtype(dtype),
        warnings=(warning,) * (missing > 0),
        close=reader.close,
    )


def _voxel_size(root: ElementTree.Element) -> list[float]:
    """Return it in micrometres. The file has metres, whichever unit it names for display."""
    paths = (f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value" for axis in "ZYX")
    return [float(root.findtext(path) or 0) * 1e6 for path in paths]
