"""Writing an output's array as an OME-TIFF, in bounded memory."""

import itertools
import json
import math
import re
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.formats.metadata.tiff import NAMESPACE
from blockpredict.geometry.blocks import ceil_div, round_up
from blockpredict.geometry.units import exact
from blockpredict.machine.devices import usable_cores
from blockpredict.outputs.metadata import time_axis
from blockpredict.outputs.provenance import raw_grid, raw_header
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.exporter import Read
from blockpredict.volumes.time_axis import TIME_UNITS

DTYPES = ("uint8", "uint16", "uint32", "float32")
PIECE_BYTES = 128 << 20  # of the voxels that are read at once, unless one plane of a tile is more
_TILE_SIDE = 512
_BIGTIFF_BYTES = 2**31  # half of what a classic TIFF can address, which leaves room for its tags
_IMAGEJ_BYTES = 4.2e9  # what a classic TIFF surely holds, even if nothing compresses
_PLANE_BYTES = 512  # of the tags of a plane, and what OME-XML says of it
_IMAGEJ_UNITS = {"um": "micron", "angstrom": "\\u00C5"}
_OME_UNITS = {
    **{symbol: symbol for symbol in ("fm", "pm", "nm", "mm", "cm", "dm", "m", "km")},
    "angstrom": "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}",
    "um": "\N{MICRO SIGN}m",
    "inch": "in",
    "foot": "ft",
}


def is_for_imagej(plan: Plan, output: OutputPlan) -> bool:
    """Whether it is written for plain ImageJ too, which takes no tiles, levels or BigTIFF."""
    planes = plan.time_count * math.prod(output.stored_channels) * plan.shape[0]
    plane_bytes = math.prod(plan.shape[1:]) * np.dtype(output.dtype).itemsize + _PLANE_BYTES
    fits = planes * plane_bytes < _IMAGEJ_BYTES and plane_bytes < 2**31
    fits &= all(2**-31 < size < 2**31 for size in plan.voxel_size[1:])  # in a resolution tag
    return fits and output.levels == 1 and not re.search(r"\.ome\.tiff?$", output.path.lower())


def write_ome_tiff(plan: Plan, output: OutputPlan, file: Path, read: Read) -> None:
    """Write all levels of an output. The same voxels of one run make the same bytes.

    A chunk spans many planes, but a TIFF is written plane by plane. So tiles are compressed to a
    temporary file in the order of the chunks, and then copied in the order of the planes.
    """
    import tifffile  # only this stage needs it

    for_imagej, levels = is_for_imagej(plan, output), plan.levels[: output.levels]
    planes = (plan.time_count, math.prod(output.stored_channels), plan.shape[0])
    *_, height, width = plan.shape
    tile = (min(height, ceil_div(_TILE_SIDE**2, width)), width)  # a strip
    if not for_imagej:
        tile = (min(_TILE_SIDE, round_up(height, 16)), min(_TILE_SIDE, round_up(width, 16)))
    # The offset and the length of each tile of each level.
    extents = [np.zeros((*planes, *map(ceil_div, n.shape[1:], tile), 2), np.int64) for n in levels]
    with tempfile.TemporaryFile(dir=file.parent) as spool:
        for level, own in enumerate(extents):
            for place, encoded in _encoded_tiles(plan, output, level, tile, for_imagej, read):
                own[place] = spool.tell(), len(encoded)
                spool.write(encoded)

        def in_plane_order(own: NDArray[np.int64]) -> Iterator[bytes]:
            for offset, length in (own.swapaxes(1, 2) if for_imagej else own).reshape(-1, 2):
                spool.seek(offset)
                yield spool.read(length)

        tag_bytes = sum(_PLANE_BYTES * math.prod(planes) + own.nbytes for own in extents)
        is_big = not for_imagej and spool.tell() + tag_bytes > _BIGTIFF_BYTES
        layout: dict[str, Any] = {"tile": tile, "metadata": None}
        if for_imagej:  # with metadata, tifffile adds a second description
            layout = {"rowsperstrip": tile[0], "metadata": {}, "resolutionunit": "none"}
            layout["resolution"] = [1 / size for size in plan.voxel_size[:0:-1]]
        xml = _ome_xml(plan, output, planes, for_imagej).encode()
        first: dict[str, Any] = {"description": xml, "subifds": len(levels) - 1}
        with tifffile.TiffWriter(file, bigtiff=is_big, ome=False) as writer:
            for level, own in enumerate(extents):
                writer.write(
                    in_plane_order(own),
                    shape=(math.prod(planes), *levels[level].shape[1:]),
                    planarconfig="contig",  # without this and the next, a width of 1 is dropped
                    extrasamples=(),
                    dtype=output.dtype,
                    compression="zlib",
                    photometric="minisblack",
                    **layout | ({"subfiletype": 1} if level else first),
                )
    if for_imagej:  # which reads the last description, as in Micro-Manager's files
        with tifffile.TiffFile(file, mode="r+", is_ome=False) as written:
            last = [tag for tag in written.pages.first.tags if tag.name == "ImageDescription"][-1]
            last.overwrite(_imagej_description(plan, planes))


def _encoded_tiles(
    plan: Plan, output: OutputPlan, level: int, tile: tuple[int, int], is_strip: bool, read: Read
) -> Iterator[tuple[tuple[int, ...], bytes]]:
    """Yield each compressed tile, with its time point, channel, plane, row and column."""
    (height, width), whole = tile, Roi((0, 0, 0), plan.levels[level].shape)

    def encode(values: NDArray[Any]) -> bytes:
        padded = np.zeros(values.shape if is_strip else tile, values.dtype)
        padded[: values.shape[0], : values.shape[1]] = values
        return zlib.compress(padded.data, 1)

    # As deep and as high as a chunk, so that few are read twice.
    fitting = max(1, PIECE_BYTES // (height * width * output.voxel_bytes))
    depth = min(output.chunks[0], fitting)
    shape = (depth, height * min(ceil_div(output.chunks[1], height), fitting // depth), width)
    with ThreadPoolExecutor(usable_cores()) as threads:
        for point in range(plan.time_count):
            for z, y, x in itertools.product(*map(range, (0, 0, 0), whole.shape, shape)):
                piece = read(Roi((z, y, x), shape).intersect(whole), point, level)
                places = list(
                    itertools.product(*map(range, (0, 0, 0), piece.shape, (1, 1, height)))
                )
                tiles = threads.map(encode, [piece[c, i, j : j + height] for c, i, j in places])
                del piece  # before the next needs the memory
                for (channel, plane, row), encoded in zip(places, tiles, strict=True):
                    yield (point, channel, z + plane, (y + row) // height, x // width), encoded


def _imagej_description(plan: Plan, planes: tuple[int, int, int]) -> str:
    import tifffile

    (times, channels, sections), when = planes, time_axis(plan)
    fields: dict[str, Any] = {"unit": _IMAGEJ_UNITS.get(plan.units or "", plan.units or "pixel")}
    fields["spacing"] = plan.voxel_size[0]
    for axis, corner, size in zip("zyx", plan.offset, plan.voxel_size, strict=True):
        fields[f"{axis}origin"] = float(-exact(corner) / exact(size))
    if when.units and not when.times:
        fields |= {"finterval": when.step, "tunit": when.units}
    shape = (times, sections, channels, *plan.shape[1:])
    return tifffile.imagej_description(shape, "TZCYX", **fields)


def _ome_xml(plan: Plan, output: OutputPlan, planes: tuple[int, int, int], for_imagej: bool) -> str:
    import tifffile

    metadata, plane = _ome_metadata(plan, output), plan.shape[1:]
    document = tifffile.OmeXml(**metadata)
    document.addimage(
        output.dtype, (*planes, *plane), (math.prod(planes), 1, 1, *plane, 1), **metadata
    )
    xml = document.tostring(declaration=True)
    if not for_imagej or min(planes[1:]) == 1:
        return xml
    # ImageJ takes the channels of a section one after another. For other readers, z stays first.
    pages = (
        f'<TiffData IFD="{page}" FirstT="{t}" FirstZ="{z}" FirstC="{c}" PlaneCount="1"/>'
        for page, (t, z, c) in enumerate(np.ndindex(planes[0], planes[2], planes[1]))
    )
    return re.sub("<TiffData [^>]*/>", "".join(pages), xml)


def _ome_metadata(plan: Plan, output: OutputPlan) -> dict[str, Any]:
    identity = uuid.uuid5(uuid.UUID(plan.run_id), str(plan.outputs.index(output)))
    metadata: dict[str, Any] = {"axes": "TCZYX", "UUID": str(identity)}
    unit = _OME_UNITS.get(plan.units or "", "pixel")  # OME takes no unit to mean micrometres
    for axis, size in list(zip("ZYX", plan.voxel_size, strict=True))[-plan.ndim :]:
        metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
    when, planes = time_axis(plan), _plane_positions(plan, output, unit)
    if when.units in TIME_UNITS:  # OME takes no unit to mean seconds
        time_unit = when.units.replace("us", "\N{MICRO SIGN}s")
        if not when.times:
            metadata |= {"TimeIncrement": when.step, "TimeIncrementUnit": time_unit}
        if when.times or when.start:
            times = when.times or when.start + when.step * np.arange(plan.time_count)
            each = np.repeat(times, len(planes) // plan.time_count).tolist()
            rows = zip(planes, each, strict=True)
            planes = [plane | {"DeltaT": time, "DeltaTUnit": time_unit} for plane, time in rows]
    if output.channel_names:
        metadata["Channel"] = {"Name": list(output.channel_names)}
    if any(planes):
        metadata["Plane"] = planes
    record = {
        "shape": plan.shape,
        "offset": plan.offset,
        "direction": plan.base.direction,
        "raw_grid": raw_grid(plan),
        **raw_header(plan),
        "range": output.range,
    }
    metadata["MapAnnotation"] = {"Namespace": NAMESPACE} | {
        name: json.dumps(value) for name, value in record.items()
    }
    return metadata


def _plane_positions(plan: Plan, output: OutputPlan, unit: str) -> list[dict[str, Any]]:
    """Return the corner of each plane, for other programs. OME has no other place for an offset."""
    z, y, x = plan.offset
    planes = []
    for index in range(plan.shape[0]):
        corner = {"Z": float(exact(z) + index * exact(plan.voxel_size[0])), "Y": y, "X": x}
        axes = "ZYX"[-plan.ndim :] if any(plan.offset) else ""
        planes.append(
            {f"Position{axis}": corner[axis] for axis in axes}
            | {f"Position{axis}Unit": unit for axis in axes}
        )
    return planes * plan.time_count * math.prod(output.stored_channels)
