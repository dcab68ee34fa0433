"""Building an output's zarr and OME-Zarr metadata.

It is built as plain data, not by a library call that creates the array. Planning compares it with
an existing array, and an array must appear together with the id of its run. tensorstore does not
write groups or format 2 attributes, and zarr-python does not sync what it writes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from funlib.geometry import Roi

from blockpredict.config.quantities import format_list
from blockpredict.geometry.affinities import stored_neighborhood
from blockpredict.geometry.units import exact, ome_unit
from blockpredict.geometry.volume_info import TimeAxis
from blockpredict.plans import OutputPlan, Plan
from blockpredict.volumes.time_axis import TIME_UNITS, of_points

_AXIS_TYPES = {"t": "time", "c": "channel"}
_CHANNEL_COLOURS = ("FF0000", "00FF00", "0000FF")
_COMPRESSORS: dict[str, dict[str, Any]] = {
    "zstd": {"level": 1},
    "gzip": {"level": 4},
    "blosc": {"cname": "zstd", "clevel": 1, "blocksize": 0},
}


def _whole_as_int(values: Sequence[float]) -> list[float]:
    """Turn whole floats into integers, which daisy's `Coordinate` expects."""
    return [int(value) if float(value).is_integer() else value for value in values]


def axis_names(plan: Plan, output: OutputPlan) -> list[str]:
    return (
        ["t"] * bool(plan.time_points)
        + ["c"] * len(output.stored_channels)
        + list("zyx"[-plan.ndim :])
    )


def stored_shape(plan: Plan, output: OutputPlan, spatial: Sequence[int]) -> list[int]:
    """Return the shape of an array with all its axes."""
    return [plan.time_count] * bool(plan.time_points) + [
        *output.stored_channels,
        *spatial[-plan.ndim :],
    ]


def chunk_shape(plan: Plan, output: OutputPlan, spatial: Sequence[int]) -> list[int]:
    """Return the shape of a chunk or a shard, which has all channels and one time point."""
    return [1] * bool(plan.time_points) + [*output.stored_channels, *spatial[-plan.ndim :]]


def time_axis(plan: Plan) -> TimeAxis:
    """Return when the output's time points were taken, by the first input that has a series."""
    if not plan.time_points or plan.only_counts_time:
        return TimeAxis()
    series = list(zip(*(point.times for point in plan.time_points), strict=True))
    first = next((index for index, points in enumerate(series) if len(set(points)) > 1), 0)
    return of_points(plan.inputs[first].info.as_given.time_axis, series[first])


def placement(plan: Plan, output: OutputPlan, level: int) -> dict[str, Any]:
    """Return the attributes that place a level in world space, for daisy and funlib.persistence."""
    axes, time = axis_names(plan, output), bool(plan.time_points)
    when = time_axis(plan)
    uneven = {"times": list(when.times), "time_units": when.units} if when.times else {}
    voxel_size = [when.step] * time + list(plan.levels[level].voxel_size[-plan.ndim :])
    names = {"channel_names": list(output.channel_names)} if output.channel_names else {}
    offsets = stored_neighborhood(plan.neighborhood_of(output), output.channels, plan.ndim)
    # The offsets count voxels of the finest level.
    affinities = {"neighborhood": offsets} if offsets and not (level or output.is_labels) else {}
    diameter = None if level else plan.diameter()
    direction = plan.base.direction
    return {
        "offset": _whole_as_int([when.start] * time + list(plan.offset[-plan.ndim :])),
        "resolution": _whole_as_int(voxel_size),
        "axes": axes,
        "voxel_size": _whole_as_int(voxel_size),
        "axis_names": ["c^" if axis == "c" else axis for axis in axes],
        "types": [_AXIS_TYPES.get(axis, "space") for axis in axes],
        "units": ["" if uneven else when.units or ""] * time + [plan.units or ""] * plan.ndim,
        **({"direction": list(map(list, direction))} if direction else {}),
        **uneven,
        **names,
        **affinities,
        **({"diameter": diameter} if diameter else {}),
    }


def group_metadata(zarr_format: int, attributes: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": zarr_format, "node_type": "group", "attributes": attributes}


def array_metadata(plan: Plan, output: OutputPlan, level: int) -> dict[str, Any]:
    dtype, chunks = np.dtype(output.dtype), chunk_shape(plan, output, output.chunks)
    shape = plan.levels[level].shape if plan.stores_voxels else (0, 0, 0)  # so none reads as 0
    common = {
        "zarr_format": output.zarr_format,
        "node_type": "array",
        "shape": stored_shape(plan, output, shape),
        "fill_value": 0,
        "attributes": placement(plan, output, level),
    }
    name, options = output.compression, _COMPRESSORS.get(output.compression)
    if output.zarr_format == 2:
        return common | {
            "chunks": chunks,
            "dtype": dtype.str,
            "compressor": compressor(output),
            "filters": None,
            "order": "C",
            "dimension_separator": "/",
        }
    codecs = [_codec("bytes", endian="little")]
    if options:
        extra = {
            "blosc": {"shuffle": "shuffle", "typesize": dtype.itemsize},
            "zstd": {"checksum": False},
        }
        codecs.append(_codec(name, **options, **extra.get(name, {})))  # type: ignore[arg-type]
    if output.shard:
        index = [_codec("bytes", endian="little"), {"name": "crc32c"}]
        codecs = [_codec("sharding_indexed", chunk_shape=chunks, codecs=codecs, index_codecs=index)]
        slab = plan.slabs(Roi((0, 0, 0), plan.block_shape))[0]
        chunks = chunk_shape(plan, output, slab.shape)
    return common | {
        "data_type": output.dtype,
        "chunk_grid": _codec("regular", chunk_shape=chunks),
        "chunk_key_encoding": _codec("default", separator="/"),
        "codecs": codecs,
        "dimension_names": axis_names(plan, output),
    }


def compressor(output: OutputPlan) -> dict[str, Any] | None:
    """Return the output's compressor in the form of zarr format 2."""
    name, options = output.compression, _COMPRESSORS.get(output.compression)
    return options and {"id": name, **options, **({"shuffle": 1} if name == "blosc" else {})}


def _codec(name: str, /, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}


def ome_attributes(plan: Plan, output: OutputPlan) -> dict[str, Any]:
    unit = plan.units and ome_unit(plan.units)
    space = {"type": "space", "unit": unit} if unit else {"type": "space"}
    when, time, datasets = time_axis(plan), bool(plan.time_points), []
    steps = [when.step] * time + [1.0] * len(output.stored_channels)
    starts = [when.start] * time + [0.0] * len(output.stored_channels)
    kinds = {name: {"type": kind} for name, kind in _AXIS_TYPES.items()}
    if when.units in TIME_UNITS and not when.times:
        kinds["t"]["unit"] = TIME_UNITS[when.units]
    for index, level in enumerate(plan.levels[: output.levels]):
        # OME places a voxel by its centre, and all levels share their corner.
        rows = zip(plan.offset, level.voxel_size, strict=True)
        centre = [float(exact(corner) + exact(size) / 2) for corner, size in rows]
        transforms = [
            {"type": "scale", "scale": steps + list(level.voxel_size[-plan.ndim :])},
            {"type": "translation", "translation": starts + centre[-plan.ndim :]},
        ]
        datasets.append({"path": f"s{index}", "coordinateTransformations": transforms})
    image = {
        "name": output.blocks_path.rpartition("/")[2],
        "type": "mode" if output.is_labels else "mean",
        "axes": [{"name": name, **kinds.get(name, space)} for name in axis_names(plan, output)],
        "datasets": datasets,
    }
    named = {"omero": {"channels": _named_channels(output)}} if output.channel_names else {}
    if output.zarr_format == 2:
        return {"multiscales": [{"version": "0.4", **image}], **named}
    return {"ome": {"version": "0.5", "multiscales": [image], **named}}


def _named_channels(output: OutputPlan) -> list[dict[str, Any]]:
    """Return OME-Zarr's `omero` channels, each of which must have a colour and a window."""
    top = int(np.iinfo(output.dtype).max) if output.range else 1
    window = {"min": 0, "max": top, "start": 0, "end": top}
    return [
        {"label": name, "color": _CHANNEL_COLOURS[index % 3], "active": index < 3, "window": window}
        for index, name in enumerate(output.channel_names)
    ]


def funlib_fault(voxel_size: Sequence[float], offset: Sequence[float]) -> str | None:
    """Return a warning if funlib.persistence would put such an array in the wrong place."""
    if all(float(value).is_integer() for value in (*voxel_size, *offset)):
        return None
    return (
        f"funlib.persistence cuts off fractions, so it would misplace the output (voxel size "
        f"{format_list(voxel_size)}, offset {format_list(offset)}). The stored attributes are "
        "exact. For that library, give input.voxel_size and input.offset in a smaller unit."
    )
