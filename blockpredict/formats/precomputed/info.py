"""The `info` of a precomputed output, and what the format can't hold."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from blockpredict.config.quantities import format_list
from blockpredict.errors import ConfigError
from blockpredict.formats.common.lengths import known_units
from blockpredict.formats.metadata.precomputed import TRANSLATION
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.shards import largest_shard, shard_shapes
from blockpredict.geometry.units import convert, exact
from blockpredict.plans import OutputPlan, Plan

_DTYPES = ("uint8", "uint16", "uint32", "uint64", "float32")
_PACKED_DTYPES = ("uint32", "uint64")  # the encoding takes no others
_PACKED_LABELS = {
    "encoding": "compressed_segmentation",
    "compressed_segmentation_block_size": [8, 8, 8],
}
_MOST_PACKED_VOXELS = 2**22  # in a chunk, whose tables have offsets of 24 bits
_MINISHARD_BITS = 9  # a reader fetches the index of so many chunks at once


def translation(plan: Plan) -> list[Fraction]:
    """Return the part of the corner that the format can't hold, in finest voxels as z, y, x.

    OME-Zarr puts a voxel's centre on the origin, and so the corner half a voxel before it. That
    voxel may be the input's, and a whole fraction of ours.
    """
    found = []
    for corner, size in zip(plan.offset, plan.voxel_size, strict=True):
        place = exact(corner) / exact(size)
        rest = place - math.ceil(place)
        parts = round(-1 / (2 * rest)) if rest < -1e-3 else 0
        is_half = parts and abs(rest + Fraction(1, 2 * parts)) < 1e-6
        found.append(rest if is_half else Fraction(0))
    return found


def voxel_offset(plan: Plan, level: int) -> list[Fraction]:
    """Return a level's corner in its own voxels, as z, y, x. The format needs whole numbers."""
    sizes = plan.levels[level].voxel_size
    rows = zip(plan.offset, translation(plan), plan.voxel_size, sizes, strict=True)
    return [(exact(at) - rest * exact(finest)) / exact(size) for at, rest, finest, size in rows]


def file_shape(plan: Plan, output: OutputPlan, level: int) -> Triple:
    """Return what a file holds: a chunk, or the largest shard that no two slabs share."""
    if not _is_sharded(output):
        return output.chunks
    shape = plan.levels[level].shape
    cuts = [side if side < n else 0 for side, n in zip(plan.block_shape, shape, strict=True)]
    if plan.slab_rows and plan.slab_rows < shape[plan.slab_axis]:
        cuts[plan.slab_axis] = math.gcd(cuts[plan.slab_axis], plan.slab_rows)
    return largest_shard(output.chunks, shape, output.voxel_bytes, shape, cuts)


def _is_sharded(output: OutputPlan) -> bool:
    return output.shard and not output.is_exported  # of an export, the key is for its blocks


def info_of(plan: Plan, output: OutputPlan) -> dict[str, Any]:
    rows = zip(translation(plan), plan.voxel_size, strict=True)
    moved = [convert(float(rest * exact(size)), plan.units, "nm") for rest, size in rows]
    return {
        "@type": "neuroglancer_multiscale_volume",
        "type": "segmentation" if output.is_labels else "image",
        "data_type": output.dtype,
        "num_channels": math.prod(output.stored_channels),
        "scales": [_scale(plan, output, level) for level in range(output.levels)],
        **({TRANSLATION: moved[::-1]} if any(moved) else {}),
    }


def _scale(plan: Plan, output: OutputPlan, level: int) -> dict[str, Any]:
    own = plan.levels[level]
    return {
        "key": f"s{level}",
        "size": list(own.shape[::-1]),
        "voxel_offset": [round(n) for n in voxel_offset(plan, level)[::-1]],
        "resolution": [convert(size, plan.units, "nm") for size in own.voxel_size[::-1]],
        "chunk_sizes": [list(output.chunks[::-1])],
        **(_PACKED_LABELS if output.dtype in _PACKED_DTYPES else {"encoding": "raw"}),
        **({"sharding": _sharding(plan, output, level)} if _is_sharded(output) else {}),
    }


def _sharding(plan: Plan, output: OutputPlan, level: int) -> dict[str, Any]:
    """With no hash, the low bits of a chunk's number count within a box of chunks."""
    shapes = list(shard_shapes(output.chunks, plan.levels[level].shape))
    bits = shapes.index(file_shape(plan, output, level))
    encoding = "raw" if output.compression == "none" else "gzip"
    return {
        "@type": "neuroglancer_uint64_sharded_v1",
        "hash": "identity",
        "preshift_bits": min(bits, _MINISHARD_BITS),
        "minishard_bits": max(bits - _MINISHARD_BITS, 0),
        "shard_bits": len(shapes) - 1 - bits,
        "minishard_index_encoding": encoding,
        "data_encoding": encoding,
    }


def check(plan: Plan, output: OutputPlan) -> None:
    """Raise `ConfigError` for an output that the format can't hold."""
    path = output.path
    if output.dtype not in _DTYPES:
        raise ConfigError(
            f"{path} would hold {output.dtype}, which the precomputed format lacks. "
            f"Set the output's dtype to one of {', '.join(_DTYPES)}, or write zarr."
        )
    if plan.time_points:
        raise ConfigError(
            f"{path} would need a time axis, which the precomputed format lacks. "
            "Set input.time to one number, or write zarr."
        )
    if output.dtype in _PACKED_DTYPES and math.prod(output.chunks) > _MOST_PACKED_VOXELS:
        raise ConfigError(
            f"{path} would have chunks of {list(output.chunks)}, but `compressed_segmentation` "
            f"takes at most {_MOST_PACKED_VOXELS:,} voxels. Lower the output's chunks."
        )
    known_units(plan, path)
    info_of(plan, output)  # refuses a unit that can't be converted to nm
    for level in range(output.levels):
        if any(abs(n - round(n)) > 1e-6 for n in voxel_offset(plan, level)):
            voxel_size = plan.levels[level].voxel_size[-plan.ndim :]
            advice = f", set `levels: {level}`" if level else ""
            raise ConfigError(
                f"{path} can't start at {format_list(plan.offset[-plan.ndim :])}: a "
                f"precomputed offset is in whole voxels, and those of level {level} are "
                f"{format_list(voxel_size)}. Move it to a multiple of that with `roi` or "
                f"input.offset{advice}, or write zarr."
            )


def notes(plan: Plan, output: OutputPlan) -> Iterator[str]:
    if _is_sharded(output):
        shard = list(map(min, file_shape(plan, output, 0), plan.shape))[-plan.ndim :]
        yield f"{output.path} has shards of {shard}."
    elif not (output.is_exported or output.dtype in _PACKED_DTYPES):
        yield f"{output.path} is not compressed. `shard: true` compresses it, into fewer files."
    if not plan.units:
        yield f"The input has no unit, so that of {output.path} is nm."
    if any(moved := [float(voxels) for voxels in translation(plan)[::-1]]):
        yield (
            f"{output.path} counts from a voxel's corner, and the input from its centre: to "
            f"overlay them in neuroglancer, translate its source by {format_list(moved)} "
            "voxels in x, y, z."
        )
