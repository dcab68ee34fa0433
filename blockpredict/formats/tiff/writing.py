"""Writing an output's array as a tiled OME-TIFF, in bounded memory."""

import itertools
import json
import math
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
from blockpredict.geometry.blocks import ceil_div
from blockpredict.geometry.units import exact
from blockpredict.machine.devices import usable_cores
from blockpredict.outputs.metadata import time_axis
from blockpredict.outputs.provenance import raw_grid
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.exporter import Read
from blockpredict.volumes.time_axis import TIME_UNITS

DTYPES = ("uint8", "uint16", "uint32", "float32")
PIECE_BYTES = 128 << 20  # of the voxels that are read at once, unless one plane of a tile is more
_TILE_SIDE = 512
_BIGTIFF_BYTES = 2**31  # half of what a classic TIFF can address, which leaves room for its tags
_OME_UNITS = {
    **{symbol: symbol for symbol in ("fm", "pm", "nm", "mm", "cm", "dm", "m", "km")},
    "angstrom": "\N{LATIN CAPITAL LETTER A WITH RING ABOVE}",
    "um": "\N{MICRO SIGN}m",
    "inch": "in",
    "foot": "ft",
}


def write_ome_tiff(plan: Plan, output: OutputPlan, file: Path, read: Read) -> None:
    """Write the finest level of an output. The same voxels of one run make the same bytes.

    A chunk spans many planes, but a TIFF is written plane by plane. So tiles are compressed to a
    temporary file in the order of the chunks, and then copied in the order of the planes.
    """
    import tifffile  # only this stage needs it

    shape = (plan.time_count, math.prod(output.stored_channels), *plan.shape)
    height, width = (min(_TILE_SIDE, 16 * ceil_div(n, 16)) for n in shape[-2:])
    counts = (*shape[:3], ceil_div(shape[3], height), ceil_div(shape[4], width))
    extents = np.zeros((*counts, 2), np.int64)  # each tile's offset and length
    with tempfile.TemporaryFile(dir=file.parent) as spool:
        for place, encoded in _encoded_tiles(plan, output, height, width, read):
            extents[place] = spool.tell(), len(encoded)
            spool.write(encoded)

        def in_plane_order() -> Iterator[bytes]:
            for offset, length in extents.reshape(-1, 2):
                spool.seek(offset)
                yield spool.read(length)

        tag_bytes = 512 * math.prod(shape[:3]) + extents.nbytes
        is_big = spool.tell() + tag_bytes > _BIGTIFF_BYTES
        with tifffile.TiffWriter(file, bigtiff=is_big, ome=True) as writer:
            writer.write(
                in_plane_order(),
                shape=shape,
                dtype=output.dtype,
                tile=(height, width),
                compression="zlib",
                photometric="minisblack",
                metadata=_ome_metadata(plan, output),
            )


def _encoded_tiles(
    plan: Plan, output: OutputPlan, height: int, width: int, read: Read
) -> Iterator[tuple[tuple[int, ...], bytes]]:
    """Yield each compressed tile, with its time point, channel, plane, row and column."""

    def encode(values: NDArray[Any]) -> bytes:
        tile = np.zeros((height, width), values.dtype)
        tile[: values.shape[0], : values.shape[1]] = values
        return zlib.compress(tile.data, 1)

    fitting = PIECE_BYTES // (height * width * output.voxel_bytes)
    shape = (max(1, min(output.chunks[0], fitting)), height, width)
    with ThreadPoolExecutor(usable_cores()) as threads:
        for point in range(plan.time_count):
            for z, y, x in itertools.product(*map(range, (0, 0, 0), plan.shape, shape)):
                piece = read(Roi((z, y, x), shape).intersect(Roi((0, 0, 0), plan.shape)), point)
                planes = list(np.ndindex(piece.shape[:2]))
                tiles = threads.map(encode, [piece[plane] for plane in planes])
                del piece  # before the next needs the memory
                for (channel, plane), tile in zip(planes, tiles, strict=True):
                    yield (point, channel, z + plane, y // height, x // width), tile


def _ome_metadata(plan: Plan, output: OutputPlan) -> dict[str, Any]:
    identity = uuid.uuid5(uuid.UUID(plan.run_id), str(plan.outputs.index(output)))
    metadata: dict[str, Any] = {"axes": "TCZYX", "UUID": str(identity)}
    unit = _OME_UNITS.get(plan.units or "", "pixel")  # OME takes no unit to mean micrometres
    for axis, size in list(zip("ZYX", plan.voxel_size, strict=True))[-plan.ndim :]:
        metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
    when = time_axis(plan)
    if when.units in TIME_UNITS:  # OME takes no unit to mean seconds
        unit = when.units.replace("us", "\N{MICRO SIGN}s")
        if not when.times:
            metadata |= {"TimeIncrement": when.step, "TimeIncrementUnit": unit}
        if when.times or when.start:
            times = when.times or when.start + when.step * np.arange(plan.time_count)
            each = np.repeat(times, math.prod(output.stored_channels) * plan.shape[0]).tolist()
            planes = metadata.setdefault("Plane", {})
            planes |= {"DeltaT": each, "DeltaTUnit": [unit] * len(each)}
    if output.channel_names:
        metadata["Channel"] = {"Name": list(output.channel_names)}
    if any(plan.offset):
        metadata["Plane"] = _plane_positions(plan, output, unit)
    record = {
        "shape": plan.shape,
        "offset": plan.offset,
        "direction": plan.base.direction,
        "raw_grid": raw_grid(plan),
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
        axes = "ZYX"[-plan.ndim :]
        planes.append(
            {f"Position{axis}": corner[axis] for axis in axes}
            | {f"Position{axis}Unit": unit for axis in axes}
        )
    return planes * plan.time_count * math.prod(output.stored_channels)
