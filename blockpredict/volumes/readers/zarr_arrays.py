"""Zarr formats 2 and 3. An OME-Zarr image stands for its finest level."""

import math
import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from blockpredict.errors import VolumeError, describe
from blockpredict.volumes.dialects.ome_zarr import multiscales_of
from blockpredict.volumes.readers.folders import Folder
from blockpredict.volumes.stored import Ancestor, Attributes, StoredArray, from_tensorstore


def open_folder(folder: Folder) -> StoredArray | None:
    if stored := _open_array(folder, ()):
        return stored
    image = group_attributes(folder)
    if not (multiscales := multiscales_of(image)):
        return None
    finest = min(multiscales[0]["datasets"], key=_voxel_volume)
    path = posixpath.normpath(str(finest["path"])).strip("/")
    if stored := _open_array(folder.child(path), (Ancestor(path, image),)):
        return stored
    raise VolumeError(f"is an OME-Zarr image without its finest level, `{path}`. Name another.")


def group_attributes(folder: Folder) -> Attributes:
    if node := folder.json("zarr.json"):
        return dict(node.get("attributes") or {})
    return folder.json(".zattrs") or {}


def _voxel_volume(dataset: Any) -> float:
    transforms = dataset.get("coordinateTransformations") or ()
    return float(math.prod(abs(s) for transform in transforms for s in transform.get("scale", ())))


def _open_array(folder: Folder, ancestors: tuple[Ancestor, ...]) -> StoredArray | None:
    spec: dict[str, Any] = {}
    if metadata := folder.json("zarr.json"):
        if metadata.get("node_type") != "array":
            return None
        driver, attributes = "zarr3", metadata.get("attributes") or {}
    elif metadata := folder.json(".zarray"):
        driver, attributes = "zarr", folder.json(".zattrs") or {}
        spec = {"metadata": _mended(metadata, folder), "assume_metadata": True}
    else:
        return None
    fields: dict[str, Any] = {
        "attributes": attributes,
        "ancestors": ancestors or folder.ancestors(group_attributes),
        "axis_names": tuple(name or "" for name in metadata.get("dimension_names") or ()) or None,
    }
    fields["stamp"] = stamp_of(folder, driver == "zarr3", attributes)
    try:
        return from_tensorstore(folder.open(driver, **spec), "zarr", **fields)
    except ValueError as error:
        if folder.local is None:
            raise VolumeError(
                f"can't be read where it is ({describe(error)}).\nCopy it to a local folder."
            ) from error
        return _open_with_zarr(folder.local, spec.get("metadata"), fields)


def stamp_of(folder: Folder, is_format_3: bool, attributes: Attributes) -> Callable[[], object]:
    """A run that replaces its output first takes its id from the array, or from its image."""
    name, mark = "zarr.json" if is_format_3 else ".zarray", attributes.get("blockpredict")
    owner = folder.parent() if isinstance(mark, dict) and "level_of" in mark else folder
    if not mark or owner is None:
        return lambda: folder.stamp(name)
    return lambda: (folder.stamp(name), group_attributes(owner).get("blockpredict"))


def _mended(metadata: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """Format 2 metadata without the slips of some writers."""
    mended = {**metadata, "filters": metadata.get("filters") or None}
    if metadata.get("fill_value") == "0":
        mended["fill_value"] = 0
    # Before the key existed, nested chunks went unannounced. They would all read as missing.
    if not metadata.get("dimension_separator"):
        mended["dimension_separator"] = "/" if _is_nested(metadata, folder) else "."
    return mended


def _is_nested(metadata: dict[str, Any], folder: Folder) -> bool:
    if folder.local:
        with os.scandir(folder.local) as entries:
            chunks = (entry for entry in entries if re.fullmatch(r"\d+(\.\d+)*", entry.name))
            return next((entry.is_dir() for entry in chunks), False)
    # A server can't be listed: ask for the two chunks that are likeliest to be there.
    middle = [n // 2 // side for n, side in zip(metadata["shape"], metadata["chunks"], strict=True)]
    for cell in ([0] * len(middle), middle):
        for separator in "./":
            if folder.read(separator.join(map(str, cell))) is not None:
                return separator == "/"
    return False


def _open_with_zarr(path: Path, metadata: Any, fields: dict[str, Any]) -> StoredArray:
    """Slower, but has every codec and filter of numcodecs."""
    import zarr
    from zarr.storage import LocalStore, StorePath

    if metadata:
        array = zarr.Array.from_dict(StorePath(LocalStore(path, read_only=True)), metadata)
    else:
        array = zarr.open_array(path, mode="r")
    return StoredArray(
        format="zarr",
        shape=array.shape,
        dtype=array.dtype,
        read=lambda slices: np.asarray(array[slices]),
        reread=lambda slices: np.asarray(array[slices]),
        fill_value=array.fill_value or 0,
        chunks=array.chunks,
        **fields,
    )
