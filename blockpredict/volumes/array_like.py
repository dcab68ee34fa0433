"""Reading objects with a shape, a dtype and slicing, from a factory or the Python API."""

import contextlib
import copy
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from blockpredict.config.user_code import exit_as_error, imported
from blockpredict.errors import VolumeError
from blockpredict.volumes.folders import InputFolder, group_attributes, zarr_signature
from blockpredict.volumes.metadata import parse_metadata
from blockpredict.volumes.stored import Ancestor, Doubt, Slices, StoredArray, shape_of

_THREAD_SAFE = ("numpy", "zarr", "h5py", "dask")
_PROPERTIES = ("voxel_size", "resolution", "offset", "units", "axes", "axis_names", "types")


def from_factory(factory: str, args: Mapping[str, Any], key: str) -> StoredArray:
    with imported(factory, key) as (function, _), exit_as_error():
        array = function(**copy.deepcopy(args))  # it may change them
    close = exit_as_error()(getattr(array, "close", lambda: 0))
    return replace(from_object(array), format="factory", close=close)


@exit_as_error()
def from_object(array: Any) -> StoredArray:
    if _library(array) == "funlib":
        return _from_funlib(array)
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
        raise VolumeError(
            f"gives a {type(array).__name__}. Give an array, with `shape`, `dtype` and slicing."
        )
    dtype = _dtype(array)
    lock = contextlib.nullcontext() if _library(array) in _THREAD_SAFE else threading.Lock()

    def read(slices: Slices) -> np.ndarray:
        with lock, exit_as_error():
            # Always a copy: the object may hand out its own memory.
            voxels = np.asarray(array[slices]).astype(dtype, order="C", casting="safe")
        if voxels.shape != (wanted := shape_of(slices)):
            raise ValueError(f"a slice of shape {wanted} came back with shape {voxels.shape}")
        return voxels

    stored = StoredArray(
        format=_library(array),
        shape=tuple(map(int, array.shape)),
        dtype=dtype,
        read=read,
        chunks=_chunks(array),
        attributes={**plain(getattr(array, "attrs", {})), **_properties(array)},
        ancestors=_ancestors(array),
        axis_names=_axis_names(array),
        in_memory=isinstance(array, np.ndarray) and not isinstance(array, np.memmap),
    )
    if folder := _zarr_folder(array):
        signature = zarr_signature(folder, array.metadata.zarr_format == 3, stored.attributes)
        return replace(stored, signature=signature, reread=read, fill_value=array.fill_value or 0)
    return stored


def plain(value: Any) -> Any:
    """Convert attributes to JSON types. A float32 becomes the decimal that it prints as."""
    if isinstance(value, Mapping):
        return {str(name): plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [plain(entry) for entry in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic | np.ndarray) else value


def _library(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def _dtype(array: Any) -> np.dtype[Any]:
    if _library(array) == "torch":
        return np.dtype(str(array.dtype).removeprefix("torch."))
    dtype: np.dtype[Any] = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))  # tensorstore
    return dtype


def _properties(array: Any) -> dict[str, Any]:
    values = {name: getattr(array, name, None) for name in _PROPERTIES}
    if isinstance(array, np.memmap):
        del values["offset"]  # in bytes, within its file
    return {name: plain(v) for name, v in values.items() if v is not None and not callable(v)}


def _chunks(array: Any) -> tuple[int, ...] | None:
    chunks = getattr(array, "chunks", None)
    if not isinstance(chunks, tuple | list) or len(chunks) != len(array.shape):
        return None
    # dask lists the length of every chunk.
    return tuple(int(max(side) if isinstance(side, tuple) else side) for side in chunks)


def _axis_names(array: Any) -> tuple[str, ...] | None:
    if _library(array) == "zarr":
        names = getattr(array.metadata, "dimension_names", None)
    else:
        names = array.dims if _library(array) == "xarray" else None
    return tuple(str(name or "") for name in names) if names else None


def _zarr_folder(array: Any) -> InputFolder | None:
    if _library(array) != "zarr" or not hasattr(array.store, "root"):
        return None
    return InputFolder(str((array.store.root / array.path).absolute()))


def _ancestors(array: Any) -> tuple[Ancestor, ...]:
    folder = _zarr_folder(array)
    return folder.ancestors(group_attributes) if folder else ()


def _from_funlib(array: Any) -> StoredArray:
    """Wrap a funlib.persistence array.

    Both its metadata and that of the array underneath are kept, since it may have misread that.
    """
    # Unless an operation changed the view, go around dask: that is many times faster.
    stored = source = from_object(array._source_data)
    if array.lazy_ops:
        stored = from_object(array.data)
        if stored.shape == source.shape:
            stored = replace(source, read=stored.read, reread=None, dtype=stored.dtype)
        elif _is_misread(source, array):
            text = "is a view of an array whose metadata funlib.persistence does not read in full"
            stored = replace(stored, doubts=(Doubt(text, "voxel_size"), Doubt(text, "offset")))
    attributes = dict(stored.attributes)
    if "blockpredict" in array.attrs:
        attributes["blockpredict"] = array.attrs["blockpredict"]
    defaults = {"voxel_size": 1, "offset": 0, "units": "", "types": "space"}
    for name, values in _properties(array).items():
        if name in defaults and all(value == defaults[name] for value in values):
            continue
        if name not in attributes or _truncated(attributes[name]) != values:
            attributes[name] = values
    return replace(stored, format="funlib.persistence", attributes=attributes)


def _is_misread(source: StoredArray, array: Any) -> bool:
    stated = [parsed for parsed in parse_metadata(source) if parsed.voxel_size or parsed.offset]
    return any(
        parsed.centred
        or not set(array.voxel_size) <= set(parsed.voxel_size or array.voxel_size)
        or any(value % 1 for value in parsed.offset or ())
        for parsed in stated
    )


def _truncated(values: Any) -> list[Any]:
    """Truncate floats to integers, as funlib.persistence does with stored values."""
    return [int(value) if isinstance(value, float) else value for value in values]
