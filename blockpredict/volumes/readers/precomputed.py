"""Neuroglancer's precomputed volumes: the finest scale, or the one that the path ends in."""

import json
import math
from typing import Any

from blockpredict.errors import VolumeError
from blockpredict.volumes.readers.folders import Folder
from blockpredict.volumes.stored import StoredArray, from_tensorstore


def open_folder(folder: Folder) -> StoredArray | None:
    if info := _info(folder):
        finest = min(info["scales"], key=lambda scale: math.prod(scale["resolution"]))
        return _open_scale(folder, info, finest)
    parent = folder.parent()
    if parent and (info := _info(parent)):
        for scale in info["scales"]:
            if scale["key"] == folder.name:
                return _open_scale(parent, info, scale)
    return None


def _info(folder: Folder) -> dict[str, Any] | None:
    """`info` is also a likely name for somebody's notes."""
    try:
        info = json.loads(folder.read("info") or b"null")
    except ValueError:
        return None
    return info if isinstance(info, dict) and info.get("scales") else None


def _open_scale(folder: Folder, info: dict[str, Any], scale: dict[str, Any]) -> StoredArray:
    if folder.local:
        # Such chunks are not found under their own names, and would read as zeros.
        packed = next((folder.local / scale["key"]).glob("*-*_*-*_*-*.*"), None)
        if packed:
            raise VolumeError(
                f"has chunks compressed as whole files, such as {packed.name}. "
                "Decompress them (gunzip), or write the volume with `compress=False`."
            )
    array = folder.open("neuroglancer_precomputed", scale_index=info["scales"].index(scale))
    return from_tensorstore(
        array.translate_to[0].T,
        "precomputed",
        attributes={"scale": scale},
        stamp=lambda: _stamp(folder, scale["key"]),
        axis_names=("c", "z", "y", "x"),
    )


def _stamp(folder: Folder, key: str) -> object:
    """A scale's folder can go while `info` stays."""
    return folder.stamp("info"), folder.local and (folder.local / key).is_dir()
