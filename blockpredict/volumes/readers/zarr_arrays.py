"""Reading zarr formats 2 and 3. An OME-Zarr image opens as its finest level."""

import itertools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blockpredict.errors import VolumeError, describe
from blockpredict.volumes.dialects.ome_zarr import finest_level, multiscales_of, ome_of
from blockpredict.volumes.readers.chunk_files import Cell, ChunkFiles, checked
from blockpredict.volumes.readers.codec_settings import zarr_2_compressor, zarr_3_codecs
from blockpredict.volumes.readers.folders import Folder, choose_among
from blockpredict.volumes.stored import Ancestor, Attributes, StoredArray, from_tensorstore

_MAX_IMAGES = 21  # enough to show that the list goes on


def open_folder(folder: Folder) -> StoredArray | None:
    if stored := _open_array(folder, ()):
        return stored
    image = group_attributes(folder)
    if not (multiscales := multiscales_of(image)):
        is_collection = "bioformats2raw.layout" in ome_of(image)
        return open_folder(folder.child(_only_image(folder, image))) if is_collection else None
    path = finest_level(multiscales[0])
    if stored := _open_array(folder.child(path), (Ancestor(path, image, folder.location),)):
        return stored
    raise VolumeError(f"is an OME-Zarr image without its finest level, `{path}`. Name another.")


def group_attributes(folder: Folder) -> Attributes:
    if node := folder.json("zarr.json"):
        return dict(node.get("attributes") or {})
    return folder.json(".zattrs") or {}


def _only_image(root: Folder, attributes: Attributes) -> str:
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


def _open_array(folder: Folder, ancestors: tuple[Ancestor, ...]) -> StoredArray | None:
    spec: dict[str, Any] = {}
    if metadata := folder.json("zarr.json"):
        if metadata.get("node_type") != "array":
            return None
        driver, attributes = "zarr3", metadata.get("attributes") or {}
        if (codecs := zarr_3_codecs(metadata["codecs"])) != metadata["codecs"]:
            spec = {"metadata": metadata | {"codecs": codecs}, "assume_metadata": True}
        files = _format_3_files(folder, metadata)
    elif metadata := folder.json(".zarray"):
        driver, attributes = "zarr", folder.json(".zattrs") or {}
        separator, files = _format_2_files(folder, metadata)
        spec = {"metadata": _corrected(metadata, separator), "assume_metadata": True}
    else:
        return None
    fields: dict[str, Any] = {
        "attributes": attributes,
        "ancestors": ancestors or folder.ancestors(group_attributes),
        "axis_names": tuple(name or "" for name in metadata.get("dimension_names") or ()) or None,
    }
    fields["stamp"] = stamp_of(folder, driver == "zarr3", attributes)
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


def stamp_of(folder: Folder, is_format_3: bool, attributes: Attributes) -> Callable[[], object]:
    """Return a function whose result changes when the array is replaced.

    It includes the `blockpredict` attribute of the array, or of its image, because a run that
    replaces its output first removes the run id there.
    """
    name, record = "zarr.json" if is_format_3 else ".zarray", attributes.get("blockpredict")
    owner = folder.parent() if isinstance(record, dict) and "level_of" in record else folder
    if not record or owner is None:
        return lambda: folder.stamp(name)
    return lambda: (folder.stamp(name), group_attributes(owner).get("blockpredict"))


def _corrected(metadata: dict[str, Any], separator: str) -> dict[str, Any]:
    """Return format 2 metadata without the mistakes and extra settings of some writers."""
    return metadata | {
        "filters": metadata.get("filters") or None,
        "compressor": zarr_2_compressor(metadata.get("compressor")),
        "fill_value": 0 if metadata.get("fill_value") == "0" else metadata.get("fill_value"),
        "dimension_separator": separator,
    }


def _key(cell: Cell, separator: str) -> str:
    return separator.join(map(str, cell)) or "0"


def _format_3_files(folder: Folder, metadata: dict[str, Any]) -> ChunkFiles:
    encoding = metadata["chunk_key_encoding"]
    encoding = encoding if isinstance(encoding, dict) else {"name": encoding}
    is_v2 = encoding["name"] == "v2"
    separator = encoding.get("configuration", {}).get("separator", "." if is_v2 else "/")
    prefix = "" if is_v2 else f"c{separator}"
    sides = metadata["chunk_grid"]["configuration"]["chunk_shape"]
    return ChunkFiles(folder, metadata["shape"], sides, lambda cell: prefix + _key(cell, separator))


def _format_2_files(folder: Folder, metadata: dict[str, Any]) -> tuple[str, ChunkFiles]:
    """Return the separator in the chunks' names, and their files.

    Writers from before `dimension_separator` could nest chunks without saying so.
    """
    flat = ChunkFiles(folder, metadata["shape"], metadata["chunks"], lambda cell: _key(cell, "."))
    if found := metadata.get("dimension_separator") or _separator_in_use(flat):
        return found, replace(flat, name=lambda cell: _key(cell, found))
    # No chunk was found to tell by, so each that seems absent is looked for under both names.
    return ".", replace(flat, aliases=lambda cell: [_key(cell, "/")])


def _separator_in_use(files: ChunkFiles) -> str | None:
    folder = files.folder
    if folder.local:
        with os.scandir(folder.local) as entries:
            names = (entry.name for entry in entries if re.fullmatch(r"\d+(\.\d+)*", entry.name))
            return next(("." if "." in name else "/" for name in names), None)
    # A server can't be listed.
    return files.first_answer(
        lambda cell: next((s for s in "./" if folder.has(_key(cell, s))), None)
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
