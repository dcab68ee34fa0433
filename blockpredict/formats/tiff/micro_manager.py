"""Micro-Manager's TIFF stacks, whose planes tifffile lays out by the index map in each file."""

from typing import Any

import numpy as np
import tifffile

from blockpredict.errors import VolumeError
from blockpredict.volumes.folders import choose_among

_COLUMNS = ("channel", "slice", "time point", "position")  # of the index map
_FIX = "Put any other files of the set beside it, under their original names, or export it again."


def planes_of(
    tiff: tifffile.TiffFile, inner: str
) -> tuple[list[Any], tuple[int, ...], str, tuple[str, ...]]:
    """Return the pages, shape, axes and warnings of stage position `inner`, or the file's own.

    A page is None only in the time points after an acquisition was stopped.
    """
    series = tiff.series[0]
    index_map = (tiff.micromanager_metadata or {})["IndexMap"]
    if not series.is_multifile:
        # tifffile would count from the first plane that is there, and so move all of them.
        for name, first in zip(_COLUMNS[:3], index_map.min(axis=0), strict=False):
            if first:
                raise VolumeError(f"lacks its first {first} {name}(s). {_FIX}")
    axes, split = series.axes, len(series.axes) - len(series.keyframe.axes)
    pages = list(series)
    numbers = np.arange(len(pages)).reshape(series.shape[:split])
    count = series.shape[axes.index("R")] if "R" in axes else 1
    position = _position(inner, count, sorted(set(index_map[:, 3].tolist())))
    if "R" in axes:
        numbers, axes = np.take(numbers, position, axes.index("R")), axes.replace("R", "")
    pages = [pages[number] for number in np.ravel(numbers)]

    warnings: tuple[str, ...] = ()
    if missing := [index for index, page in enumerate(pages) if page is None]:
        whole = missing[0] * len(numbers) // len(pages) if axes.startswith("T") else 0
        if not whole:
            raise VolumeError(f"lacks {len(missing)} of its {len(pages)} planes. {_FIX}")
        warnings = (f"lacks planes from time point {whole} on; reading one of them fails",)
    return pages, (*numbers.shape, *series.shape[split:]), axes, warnings


def _position(inner: str, count: int, own: list[int]) -> int:
    if not inner and count == 1:
        return 0
    if not inner and len(own) == 1:
        return own[0]
    if inner.isdecimal() and int(inner) < count:
        return int(inner)
    if inner:
        raise VolumeError(f"does not exist. The stage positions are 0 to {count - 1}.")
    raise VolumeError(f"holds {count} stage positions. {choose_among([*map(str, range(count))])}")
