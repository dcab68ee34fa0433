"""Reading zarr formats 2 and 3. An OME-Zarr image opens as its finest level."""

import itertools
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blockpredict.errors import VolumeError, describe
from blockpredict.formats.common.chunk_files import ChunkFiles, checked
from blockpredict.formats.common.codec_settings import zarr_2_compressor, zarr_3_codecs
from blockpredict.formats.metadata.ome_zarr import finest_level
from blockpredict.storage.zarr import chunk_keys, multiscales_of, ome_of
from blockpredict.volumes.folders import InputFolder, choose_among, group_attributes, zarr_signature
from blockpredict.volumes.stored import Ancestor, Attributes, StoredArray, from_tensorstore

_MAX_IMAGES = 21  # enough to show that the list goes on
_KEYS = {separator: chunk_keys({"dimension_separator": separator}) for separator in "./"}


def open_folder(folder: InputFolder) -> StoredArray | None:
    stored = _open_array_or_image(folder)
    return stored and replace(stored, levels=partial(folder.levels, stored.ancestors))


def _open_array_or_image(folder: InputFolder) -> StoredArray | None:
    if stored := _open_array(folder, ()):
        return stored
    image = group_attributes(folder)
    if not (multiscales := multiscales_of(image)):
        is_collection = "bioformats2raw.layout" in ome_of(image)
        return (
            _open_array_or_image(folder.child(_only_image(folder, image)))
            if is_collection
            else None
        )
    path = finest_level(multiscales[0])
    if stored := _open_array(folder.child(path), (Ancestor(path, image, folder.location),)):
        return stored
    raise VolumeError(f"is an OME-Zarr image without its finest level, `{path}`. Name another.")


def _only_image(root: InputFolder, attributes: Attributes) -> str:
    """Return the path of the image in a folder that bioformats2raw made. Several are refused."""
    if plate := ome_of(attributes).get("plate"):
        fields = [f"{well['path']}/0" for well in plate["wells"]]
        raise VolumeError(f"is a plate, not an image. {choose_among(fields)}")

    def is_image(path: str) -> bool:
        return bool(multiscales_of(group_attributes(root.child(path))))

    listed = ome_of(group_attributes(root.child("OME"))).get("series")
    paths = listed or list(itertools.takewhile(is_image, map(str, range(_MAX_IMAGES))))
    if len(paths) > 1:
        raise VolumeError(f"holds several images. {choose_among(paths)}")
    if not paths or not is_image(paths[0]):
        raise VolumeError("was made by bioformats2raw, but its image is missing. Convert it again.")
    return str(paths[0])


def _open_array(folder: InputFolder, ancestors: tuple[Ancestor, ...]) -> StoredArray | None:
    spec: dict[str, Any] = {}
    if metadata := folder.read_json("zarr.json"):
        if metadata.get("node_type") != "array":
            return None
        driver, attributes = "zarr3", metadata.get("attributes") or {}
        if (codecs := zarr_3_codecs(metadata["codecs"])) != metadata["codecs"]:
            spec = {"metadata": metadata | {"codecs": codecs}, "assume_metadata": True}
        sides = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        files = ChunkFiles(folder, metadata["shape"], sides, chunk_keys(metadata))
    elif metadata := folder.read_json(".zarray"):
        driver, attributes = "zarr", folder.read_json(".zattrs") or {}
        separator, files = _format_2_files(folder, metadata)
        spec = {"metadata": _corrected(metadata, separator), "assume_metadata": True}
    else:
        return None
    fields: dict[str, Any] = {
        "attributes": attributes,
        "ancestors": ancestors or folder.ancestors(group_attributes),
        "axis_names": tuple(name or "" for name in metadata.get("dimension_names") or ()) or None,
    }
    fields["signature"] = zarr_signature(folder, driver == "zarr3", attributes)
    try:
        stored = from_tensorstore(folder.open(driver, **spec), "zarr", **fields)
    except ValueError as error:
        if folder.local is None:
            raise VolumeError(
                f"can't be read where it is ({describe(error)}).\nCopy it to a local folder."
            ) from error
        stored = _open_with_zarr(folder.local, spec.get("metadata"), fields)
    sharded = tuple(files.sides) != stored.chunks
    stored = files.listed(stored, ("zarr.json", ".zarray", ".zattrs"))
    return checked(stored, files, by_voxels=sharded and not folder.local)


def _corrected(metadata: dict[str, Any], separator: str) -> dict[str, Any]:
    """Return format 2 metadata without the mistakes and extra settings of some writers."""
    return metadata | {
        "filters": metadata.get("filters") or None,
        "compressor": zarr_2_compressor(metadata.get("compressor")),
        "fill_value": 0 if metadata.get("fill_value") == "0" else metadata.get("fill_value"),
        "dimension_separator": separator,
    }


def _format_2_files(folder: InputFolder, metadata: dict[str, Any]) -> tuple[str, ChunkFiles]:
    """Return the separator in the chunks' names, and their files.

    Writers from before `dimension_separator` could nest chunks without saying so.
    """
    flat = ChunkFiles(folder, metadata["shape"], metadata["chunks"], _KEYS["."])
    if found := metadata.get("dimension_separator") or _separator_in_use(flat):
        return found, replace(flat, name=chunk_keys({"dimension_separator": found}))
    # No chunk was found to tell by, so each that seems absent is looked for under both names.
    return ".", replace(flat, aliases=lambda cell: [_KEYS["/"](cell)])


def _separator_in_use(files: ChunkFiles) -> str | None:
    folder = files.folder
    if folder.local:
        with os.scandir(folder.local) as entries:
            names = (entry.name for entry in entries if re.fullmatch(r"\d+(\.\d+)*", entry.name))
            return next(("." if "." in name else "/" for name in names), None)
    # A server can't be listed.
    return files.first_answer(
        lambda cell: next((s for s in "./" if folder.has(_KEYS[s](cell))), None)
    )


def _open_with_zarr(path: Path, metadata: Any, fields: dict[str, Any]) -> StoredArray:
    """Open an array with zarr-python, which is slower but has every numcodecs codec and filter."""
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
