"""Neuroglancer's precomputed volumes: the finest scale, or the one that the path ends in."""

import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from blockpredict.errors import UnfinishedInputError, VolumeError
from blockpredict.formats.common.chunk_files import Cell, ChunkFiles, checked
from blockpredict.formats.precomputed.packed_chunks import UNPACKERS, read_packed
from blockpredict.formats.precomputed.run_file import RUN_FILE, RUN_KEY, includes
from blockpredict.volumes.folders import InputFolder
from blockpredict.volumes.stored import ArrayFiles, Slices, StoredArray, from_tensorstore

_HALF_WRITTEN = ".__lock"  # what tensorstore leaves when it is killed


def open_folder(folder: InputFolder) -> StoredArray | None:
    if info := _info(folder):
        finest = min(info["scales"], key=lambda scale: math.prod(scale["resolution"]))
        return _open_scale(folder, info, finest)
    parent = folder.parent()
    if parent and (info := _info(parent)):
        for scale in info["scales"]:
            if scale["key"] == folder.name:
                return _open_scale(parent, info, scale)
    return None


def _read(folder: InputFolder, name: str) -> dict[str, Any]:
    """Parse a file, or return {}: one named `info` may be somebody's notes."""
    try:
        found = json.loads(folder.read(name) or b"null")
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}


def _info(folder: InputFolder) -> dict[str, Any] | None:
    info = _read(folder, "info")
    if not info and (run := _read(folder, RUN_FILE)):
        raise UnfinishedInputError(
            f"is the output of a run that is not complete (run {run['blockpredict']['run_id']}). "
            "Finish that run first."
        )
    return info if info.get("scales") else None


def _own_attributes(folder: InputFolder, info: dict[str, Any], level: int) -> dict[str, Any]:
    """Return those that a level of our output would have in zarr. The format holds less."""
    run = folder.read_json(RUN_FILE) if RUN_KEY in info else None
    if not (run and includes(info, run["info"]) and level < len(run["placement"])):
        return {}
    own = run["placement"][level]
    axes = ["c", "z" if "z" in own["axes"] else "c", "y", "x"]
    kept = {key: value for key, value in own.items() if key not in ("axis_names", "types")}
    return kept | {"axes": axes, "blockpredict": run["blockpredict"]}


def _open_scale(folder: InputFolder, info: dict[str, Any], scale: dict[str, Any]) -> StoredArray:
    level = info["scales"].index(scale)
    own = _own_attributes(folder, info, level)
    stored = from_tensorstore(
        folder.open("neuroglancer_precomputed", scale_index=level).translate_to[0].T,
        "precomputed",
        attributes=own or info | {"scale": scale},
        signature=lambda: _signature(folder, scale["key"], bool(own)),
        levels=lambda: [folder.below(each["key"]) for each in info["scales"]],
        axis_names=None if own else ("c", "z", "y", "x"),
    )
    sides = (stored.shape[0], *scale["chunk_sizes"][0][::-1])

    def listed(
        boxes_in: Callable[[dict[str, Any], str], list[Slices] | None],
        names_under: Callable[[Sequence[Slices]], list[str] | None] = lambda boxes: None,
    ) -> StoredArray:
        def paths_under(boxes: Sequence[Slices]) -> list[str] | None:
            names = names_under(boxes)
            return names and [name.rpartition("/")[2] for name in names]

        root, metadata = f"{folder.location}/{scale['key']}", f"{folder.location}/info"
        files = ArrayFiles((root,), (metadata,), functools.partial(boxes_in, scale), paths_under)
        return replace(stored, list_files=lambda: files) if folder.local else stored

    if scale.get("sharding"):
        for shard in (folder.local / scale["key"]).glob("*.shard") if folder.local else ():
            if link := folder.dangling_link(f"{scale['key']}/{shard.name}"):
                raise VolumeError(link)
        shards = ChunkFiles(folder, stored.shape, sides, lambda _: scale["key"])
        return checked(listed(_shard_boxes), shards, by_voxels=True)

    name = functools.partial(_chunk_name, scale)
    files = ChunkFiles(folder, stored.shape, sides, name, lambda cell: [f"{name(cell)}.gz"])
    if suffix := _compression_suffix(files, scale["key"]):
        read = functools.partial(read_packed, files, info | {"scales": [scale]}, suffix)
        return replace(listed(_chunk_boxes), read=read, reread=read)
    return checked(listed(_chunk_boxes, files.names_under), files)


def _chunk_name(scale: dict[str, Any], cell: Cell) -> str:
    first = scale.get("voxel_offset", (0, 0, 0))
    axes = zip(cell[:0:-1], scale["chunk_sizes"][0], scale["size"], first, strict=True)
    ranges = (f"{at + i * side}-{at + min((i + 1) * side, size)}" for i, side, size, at in axes)
    return f"{scale['key']}/{'_'.join(ranges)}"


def _chunk_boxes(scale: dict[str, Any], name: str) -> list[Slices]:
    ranges = re.findall(r"(-?\d+)-(-?\d+)", name)
    pairs = zip(ranges, scale.get("voxel_offset", (0, 0, 0)), strict=False)
    box = [slice(max(int(begin) - at, 0), max(int(end) - at, 0)) for (begin, end), at in pairs]
    return [(slice(None), *box[::-1])] if len(ranges) == 3 else []


def _shard_boxes(scale: dict[str, Any], name: str) -> list[Slices] | None:
    """Return the box of a shard, or None if its chunks are scattered."""
    if not (number := re.fullmatch(r"([0-9a-f]+)\.shard", name)):
        return []
    sharding, sides = scale["sharding"], list(scale["chunk_sizes"][0])
    counts = [-(-length // side) for length, side in zip(scale["size"], sides, strict=True)]
    # A chunk's id interleaves the bits of its cell: the axis and the value of each, lowest first.
    bits = [(axis, 2**i) for i in range(64) for axis in range(3) if 2**i < counts[axis]]
    within = sharding["preshift_bits"] + sharding["minishard_bits"]
    if sharding["hash"] != "identity" or len(bits) > within + sharding["shard_bits"]:
        return None
    begin = [0, 0, 0]
    for place, (axis, value) in enumerate(bits[within:]):
        begin[axis] += (int(number[1], 16) >> place & 1) * value * sides[axis]
    for axis, _ in bits[:within]:
        sides[axis] *= 2
    return [(slice(None), *(slice(begin[a], begin[a] + sides[a]) for a in (2, 1, 0)))]


def _compression_suffix(files: ChunkFiles, key: str) -> str | None:
    """Return the suffix of chunks compressed as whole files, which tensorstore would not find."""
    if files.folder.local:
        suffixes = (file.suffix for file in (files.folder.local / key).glob("*-*_*-*_*-*.*"))
        suffix = next((each for each in suffixes if each != _HALF_WRITTEN), None)
        if suffix and suffix not in UNPACKERS:
            raise VolumeError(f"has chunk files that end in {suffix}. Unpack or remove them.")
        return suffix

    def suffix_of(cell: Cell) -> str | None:
        return next((s for s in UNPACKERS if files.folder.has(files.name(cell) + s)), None)

    return files.first_answer(suffix_of)


def _signature(folder: InputFolder, key: str, is_ours: bool) -> object:
    """Return a value that changes if the volume is replaced, or the scale's folder removed."""
    run = folder.read_json(RUN_FILE) if is_ours else None  # adding meshes changes only the rest
    whole = run["blockpredict"] if run else folder.signature("info")
    return whole, folder.local and (folder.local / key).is_dir()
