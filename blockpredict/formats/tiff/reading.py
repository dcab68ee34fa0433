"""Multi-page, ImageJ, OME and Micro-Manager TIFF. `file.tif/1` is a file's second image."""

import functools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from blockpredict.errors import VolumeError
from blockpredict.formats.common.images import chosen_image
from blockpredict.formats.tiff.header import with_header
from blockpredict.formats.tiff.micro_manager import planes_of
from blockpredict.formats.tiff.pages import Page
from blockpredict.volumes.chunk_cache import ChunkCache
from blockpredict.volumes.stored import ArrayFiles, Doubt, Slices, StoredArray, shape_of

_ROLES = {"T": "t", "C": "c", "S": "c", "Z": "z", "Y": "y", "X": "x"}
_UNNAMED = "IQ"  # tifffile's letters for a plain sequence and for an unknown axis
_PAGES_KEPT = 1024
_SLIDES = ("svs", "ndpi", "qpi", "philips", "avs")
_BESIDE_A_SLIDE = ("Thumbnail", "Label", "Macro", "Map")
_TIFFFILE_AS_IMAGEJ = {"ImageJ": "1.11a", "mode": "grayscale"}  # what it writes unless told


def open_file(file: Path, inner: str) -> StoredArray:
    tiff = tifffile.TiffFile(file)
    try:
        return replace(_open_image(tiff, inner, ChunkCache()), close=tiff.close)
    except BaseException:
        tiff.close()
        raise


def open_section(file: Path, cache: ChunkCache) -> StoredArray:
    """Open one file of a folder of sections. It is not kept open: there may be thousands."""
    with tifffile.TiffFile(file) as tiff:
        first = tiff.pages.first
        if len(tiff.pages) == 1 and (tiff.imagej_metadata or {}).get("images", 1) == 1:
            # Not through its series: OME-XML would have every other file opened too.
            page = Page(first)
            stored = _assemble(first.shape, first.axes, lambda _: page, cache)
            return with_header(stored, tiff, first, 0)
        return _open_image(tiff, "", cache, lazy=False)


def _open_image(
    tiff: tifffile.TiffFile, inner: str, cache: ChunkCache, lazy: bool = True
) -> StoredArray:
    _check_not_truncated(tiff)
    images = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
    if not inner and images[0].kind in _SLIDES:
        images = [image for image in images if image.name not in _BESIDE_A_SLIDE] or images
    pages: Any
    warnings: tuple[str, ...] = ()
    if images[0].kind == "mmstack":
        series = images[0]
        pages, shape, axes, warnings = planes_of(tiff, inner)
    elif not inner and _is_one_stack(images):
        series = images[0]
        pages = sorted((page for image in images for page in image), key=_file_order)
        shape, axes = (len(pages), *series.keyframe.shape), "I" + series.keyframe.axes
    else:
        series = pages = images[chosen_image([f"shape {list(i.shape)}" for i in images], inner)]
        shape, axes = series.shape, series.axes
    if series.kind in ("ome", "ndtiff") and (missing := sum(page is None for page in pages)):
        raise VolumeError(
            f"lacks {missing} of the {len(pages)} planes that its metadata lists. "
            "Put the other files of the set beside it, under their original names."
        )
    keyframe, lock = series.keyframe, threading.Lock()
    start = series.dataoffset if series.is_truncated else None

    @functools.lru_cache(_PAGES_KEPT if lazy else None)
    def page_at(index: int) -> Page:
        with lock:
            if start is not None:
                return Page(keyframe, start + index * keyframe.nbytes)
            if pages[index] is None:
                raise OSError(f"plane {index} of {tiff.filename} was never written")
            return _page_from_own_tags(pages[index])

    stored = _assemble(shape, axes, page_at, cache)
    for index in range(0 if lazy else math.prod(shape) // keyframe.size):
        page_at(index)
    if 0 in keyframe.databytecounts:
        warnings += (f"leaves out some tiles or strips, which read as {keyframe.nodata}",)
    doubt = _axes_doubt(tiff, series.kind, shape, axes)
    stored = replace(stored, doubts=(Doubt(doubt, "axes"),) if doubt else (), warnings=warnings)
    if series.kind in ("ome", "mmstack", "ndtiff"):
        own = tiff.filehandle.path
        paths = sorted({own, *(page.parent.filehandle.path for page in pages if page is not None)})
        if series.kind == "ndtiff":
            paths.append(str(Path(own).with_name("NDTiff.index")))
        if paths != [own]:
            stored = replace(stored, list_files=lambda: ArrayFiles(tuple(paths)))
    return with_header(stored, tiff, keyframe, tiff.series.index(series))


def _axes_doubt(
    tiff: tifffile.TiffFile, kind: str, shape: tuple[int, ...], axes: str
) -> str | None:
    """Return why the axes that tifffile gives may be wrong."""
    # What tifffile makes of a plain stack, if it is not told the axes.
    is_default = _TIFFFILE_AS_IMAGEJ.items() <= (tiff.imagej_metadata or {}).items()
    is_default &= (kind, axes) == ("imagej", "CYX")
    if (is_default or (kind, axes) == ("shaped", "SYX")) and shape[0] > 2:
        return f"is stored as one image of {shape[0]} channels, which may be sections"
    if tiff.is_ome and kind not in ("ome", "mmstack") and math.prod(shape[: axes.index("Y")]) > 1:
        return "has OME-XML that does not describe its pages, which may not all be sections"
    other = [axis for axis, n in zip(axes, shape, strict=True) if n > 1 and axis not in _ROLES]
    if "Z" in axes and other:
        name = tifffile.TIFF.AXES_NAMES.get(other[0], other[0])
        return f"has an axis `{name}`, which may not be channels"
    return None


def _check_not_truncated(tiff: tifffile.TiffFile) -> None:
    """Refuse a truncated file. tifffile only logs it, and goes on with the pages it found."""
    kinds = {series.kind for series in tiff.series}
    end = tiff.pages.next_page_offset
    tiff.filehandle.seek(end or 0)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    ends = len(link) == tiff.tiff.offsetsize and not struct.unpack(tiff.tiff.offsetformat, link)[0]
    described = (tiff.imagej_metadata or {}).get("images", 1)
    if not kinds or not ends or (kinds <= {"generic", "uniform"} and described > len(tiff.pages)):
        raise VolumeError(
            f"is cut short or damaged after {len(tiff.pages)} page(s). Copy or export it again."
        )


def _is_one_stack(images: Sequence[tifffile.TiffPageSeries]) -> bool:
    """Return whether the series form one stack. tifffile makes a series of each appended page."""
    return (
        len(images) > 1
        and len({(image.keyframe.shaped, image.dtype) for image in images}) == 1
        and all(
            image.kind == "generic"
            or (image.kind == "shaped" and image.size == image.keyframe.size)
            for image in images
        )
    )


def _file_order(page: Any) -> Any:
    return page.treeindex


def _page_from_own_tags(page: Any) -> Page:
    """Build a `Page` from its own tags. tifffile assumes that it is encoded like the first."""
    handle = page.parent.filehandle
    was_closed = handle.closed  # as the other files of an OME set are
    handle.open()
    try:
        return Page(page.aspage())
    finally:
        if was_closed:
            handle.close()


def _assemble(
    shape: tuple[int, ...], axes: str, page_at: Callable[[int], Page], cache: ChunkCache
) -> StoredArray:
    """Stack pages into an array: the leading axes select a page, and the rest are the page's."""
    first = page_at(0)
    long = [axis for axis, length in enumerate(shape) if length > 1]
    long_in_page = [axis for axis, length in enumerate(first.shape) if length > 1]
    split = len(long) - len(long_in_page)
    if split < 0 or [shape[a] for a in long[split:]] != [first.shape[a] for a in long_in_page]:
        raise VolumeError(
            f"has shape {list(shape)}, which is no stack of its pages. Write it again as a stack."
        )
    leading, in_page = long[:split], dict(zip(long_in_page, long[split:], strict=True))
    numbers = np.arange(math.prod(shape[a] for a in leading)).reshape([shape[a] for a in leading])

    def read(slices: Slices) -> np.ndarray:
        part = tuple(slices[in_page[a]] if a in in_page else slice(0, 1) for a in range(5))
        wanted = np.ravel(numbers[tuple(slices[axis] for axis in leading)])
        voxels = np.empty((len(wanted), *shape_of(part)), first.dtype)
        for position, number in enumerate(wanted.tolist()):
            page = page_at(number)
            if (page.shape, page.dtype) != (first.shape, first.dtype):
                raise ValueError(f"page {number} has another shape or type than the first")
            voxels[position] = page.read(part, cache)
        return voxels.reshape(shape_of(slices))

    sides = {axis: first.segment[own] for own, axis in in_page.items()}
    return StoredArray(
        format="tiff",
        shape=tuple(shape),
        dtype=first.dtype,
        read=read,
        chunks=tuple(min(sides.get(axis, 1), length) for axis, length in enumerate(shape)),
        axis_names=_axis_names(shape, axes),
    )


def _axis_names(shape: tuple[int, ...], axes: str) -> tuple[str, ...]:
    names = [_ROLES.get(letter, "") for letter in axes]
    unnamed = [axis for axis, letter in enumerate(axes.partition("Y")[0]) if letter in _UNNAMED]
    if "z" not in names and unnamed and all(shape[axis] == 1 for axis in unnamed[:-1]):
        names[unnamed[-1]] = "z"
    return tuple(names)
