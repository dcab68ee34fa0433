"""`StoredArray`, which every reader returns: an array before its axes are interpreted."""

import functools
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorstore as ts

from blockpredict.storage.zarr import multiscales_of

Attributes = Mapping[str, Any]
Slices = tuple[slice, ...]

CACHE_BYTES = 256 << 20  # of decoded chunks, for each open volume


@dataclass(frozen=True)
class Ancestor:
    """A group above an array, and the path from it to the array."""

    path: str
    attributes: Attributes
    location: str = ""


@dataclass(frozen=True)
class Doubt:
    """Why an array may be misread. It is refused unless its config has the key `settled_by`."""

    text: str
    settled_by: Literal["axes", "channels", "normalize", "voxel_size", "offset"]


@dataclass(frozen=True)
class ArrayFiles:
    """The local files that an array is read from: `roots` are files, or one folder of files.

    `boxes_in` takes a path below that folder, and returns the boxes that the file holds, or None if
    it may affect any voxel. `paths_under` returns paths that include all files of some boxes, or
    None where the whole folder must be listed.
    """

    roots: tuple[str, ...]
    metadata: tuple[str, ...] = ()
    boxes_in: Callable[[str], list[Slices] | None] = lambda path: None
    paths_under: Callable[[Sequence[Slices]], Sequence[str] | None] = lambda boxes: None


@dataclass(frozen=True, kw_only=True)
class StoredArray:
    """An array as its file stores it, with its metadata and a function that reads it.

    Axes are in numpy's order, so N5 and precomputed, which list x first, are reversed.

    `read` takes a slice per axis, is thread-safe, and returns an array that the caller may change.
    `signature` returns another value once the array is replaced, and raises `FileNotFoundError`
    once it is gone. Where absent chunks read as `fill_value`, `reread` reads past any cache.
    `list_files` returns None if it can't name every file that is read.
    `levels` returns the locations at which the other levels of its pyramid may be.
    """

    format: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Slices], np.ndarray]
    chunks: tuple[int, ...] | None = None
    attributes: Attributes = field(default_factory=dict)
    ancestors: tuple[Ancestor, ...] = ()  # nearest first
    axis_names: tuple[str, ...] | None = None  # where the format itself names them
    doubts: tuple[Doubt, ...] = ()
    warnings: tuple[str, ...] = ()
    in_memory: bool = False
    is_written: bool = True  # False: an earlier job will write it, and `read` raises
    signature: Callable[[], object] = lambda: None
    reread: Callable[[Slices], np.ndarray] | None = None
    fill_value: Any = 0
    list_files: Callable[[], ArrayFiles | None] | None = None
    levels: Callable[[], Sequence[str]] = tuple
    close: Callable[[], object] = lambda: None

    def length_of(self, name: str) -> int:
        """Return the length of the axis with this name, or 1 if there is none."""
        return dict(zip(self.axis_names or (), self.shape, strict=False)).get(name, 1)


def level_in(ancestor: Ancestor) -> tuple[Any, Any] | None:
    """Return the multiscale and the `datasets` entry that list the array, or None."""
    for multiscale in multiscales_of(ancestor.attributes):
        for dataset in multiscale.get("datasets", ()):
            if posixpath.normpath(str(dataset["path"])).strip("/") == ancestor.path:
                return multiscale, dataset
    return None


def shape_of(slices: Slices) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in slices)


def file_signature(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def from_tensorstore(array: ts.TensorStore, format: str, **fields: Any) -> StoredArray:
    chunks = array.chunk_layout.read_chunk.shape or ()

    @functools.cache
    def rechecking() -> ts.TensorStore:
        spec = array.spec(retain_context=True)
        return ts.open(spec, read=True, recheck_cached_data=True).result()

    return StoredArray(
        format=format,
        shape=tuple(array.shape),
        dtype=array.dtype.numpy_dtype,
        read=lambda slices: array[slices].read().result(),
        reread=lambda slices: rechecking()[slices].read().result(),
        fill_value=0 if array.fill_value is None else np.asarray(array.fill_value).flat[0],
        chunks=tuple(length or 1 for length in chunks) or None,
        **fields,
    )
