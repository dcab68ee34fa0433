"""Reading a stack with one TIFF or PNG file per section: a folder, or `folder/raw_*.tif`."""

import fnmatch
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from blockpredict import tables
from blockpredict.errors import VolumeError, describe
from blockpredict.storage.locations import is_pattern
from blockpredict.volumes.chunk_cache import ChunkCache
from blockpredict.volumes.folders import CONTAINERS, InputFolder, arrays_below, choose_among
from blockpredict.volumes.section_grid import SectionGrid, arranged
from blockpredict.volumes.section_names import in_order, without_strays
from blockpredict.volumes.stored import ArrayFiles, Slices, StoredArray, file_signature, shape_of

_GROUP_FILES = (".zgroup", "zarr.json", "attributes.json")
_SECTIONS_KEPT = 1024
_SECTIONS_CHECKED = 128  # on opening; the others when they are read


def open_sections(folder: InputFolder, gaps: str | None) -> StoredArray | None:
    if folder.local is None or not (files := _images(folder.local)):
        return None
    cache = ChunkCache()

    @functools.lru_cache(_SECTIONS_KEPT)
    def section(file: Path) -> StoredArray:
        return _open_section(file, cache)

    def alike(first: Path, other: Path) -> bool:
        try:
            return _dtype_and_shape(section(first)) == _dtype_and_shape(section(other))
        except VolumeError:
            return False

    warnings: list[str] = []
    if not is_pattern(folder.local):
        files, warnings = without_strays(files, alike)
    if any(section(file).length_of("z") > 1 for file in (files[0], files[-1])):
        names = [file.name for file in files]
        raise VolumeError(f"holds stacks, not single sections. {choose_among(names)}")
    stack = _stack(files, arranged(files, gaps), section)
    return replace(stack, warnings=(*stack.warnings, *warnings))


def _images(path: Path) -> list[Path]:
    folder, pattern = (path.parent, path.name) if is_pattern(path) else (path, "*")
    if not folder.is_dir():
        return []
    # A picture beside the arrays of a group does not make it a stack.
    is_group = path.suffix.lower() in CONTAINERS or any((path / n).exists() for n in _GROUP_FILES)
    if is_group and arrays_below(path):
        return []
    return in_order(
        [
            file
            for file in folder.iterdir()
            if _section_reader(file)
            and not file.name.startswith(".")  # macOS leaves a `._name.tif` beside each file
            and fnmatch.fnmatchcase(file.name, pattern)
            and not file.is_dir()
        ]
    )


def _section_reader(file: Path) -> str | None:
    name = tables.file_format(file)
    return tables.FORMATS[name].section_reader if name else None


def _open_section(file: Path, cache: ChunkCache) -> StoredArray:
    try:
        stored: StoredArray = tables.load(str(_section_reader(file)))(file, cache)
    except VolumeError as error:
        raise VolumeError(f"has a section {file.name} that {error}") from error
    except Exception as error:
        raise VolumeError(
            f"has a section {file.name} that can't be opened ({describe(error)}). Restore it."
        ) from error
    return stored


def _dtype_and_shape(section: StoredArray) -> str:
    return f"{section.dtype.name} of shape {list(section.shape)}"


def _stack(
    files: list[Path], grid: SectionGrid, section: Callable[[Path], StoredArray]
) -> StoredArray:
    first = section(files[0])

    def checked(file: Path) -> StoredArray:
        if _dtype_and_shape(other := section(file)) != _dtype_and_shape(first):
            raise VolumeError(
                f"has sections that differ: {files[0].name} is {_dtype_and_shape(first)}, "
                f"but {file.name} is {_dtype_and_shape(other)}. "
                "Give them one shape and type, or move the files that are not sections."
            )
        return other

    for file in (*files[:: -(-len(files) // _SECTIONS_CHECKED)], files[-1]):
        checked(file)

    rank = len(grid.axes)

    def read(slices: Slices) -> np.ndarray:
        voxels = np.zeros(shape_of(slices), first.dtype)
        for place, file in np.ndenumerate(grid.files[slices[:rank]]):
            try:
                if file:
                    voxels[place] = checked(file).read(slices[rank:])
            except VolumeError as error:  # OSError fails only this block.
                raise OSError(f"{file.parent} {error}") from error
        return voxels

    def list_files() -> ArrayFiles | None:
        if first.list_files:  # a section's file refers to others
            return None
        boxes: dict[str, list[Slices]] = {}
        for place, file in np.ndenumerate(grid.files):
            if file:
                box = (*(slice(i, i + 1) for i in place), *[slice(None)] * len(first.shape))
                boxes.setdefault(file.name, []).append(box)
        # All are listed, since the loss of one may move the others.
        return ArrayFiles((str(files[0].parent),), (), boxes.get, lambda _: list(boxes))

    # A resume compares the format, so that it never mixes two orders.
    is_by_name = list(dict.fromkeys(filter(None, grid.files.flat))) == files
    # Such an axis of the file's own has length 1, or else the axes are refused.
    own = ("" if name in ("z", *grid.axes) else name for name in first.axis_names or ())
    return replace(
        first,
        format=f"{first.format} sections" + " by position" * (not is_by_name),
        shape=(*grid.files.shape, *first.shape),
        read=read,
        list_files=list_files,
        signature=lambda: (file_signature(files[0]), file_signature(files[-1])),
        chunks=(*(1,) * rank, *(first.chunks or first.shape)),
        axis_names=(*grid.axes, *own),
    )
