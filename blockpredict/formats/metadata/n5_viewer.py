"""`pixelResolution` and `downsamplingFactors` (N5 Viewer, Paintera, neuroglancer), x first.

The resolution is that of the finest level, whose first voxel has its centre at 0.
"""

import re
from collections.abc import Iterator
from typing import Any

from blockpredict.formats.metadata.cellmap import transform_of
from blockpredict.geometry.units import exact
from blockpredict.volumes.metadata import Numbers, ParsedMetadata, numbers, reverse, unit_names
from blockpredict.volumes.stored import Attributes, StoredArray

_IDENTITY = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]]


def parse(stored: StoredArray) -> Iterator[ParsedMetadata]:
    own = stored.attributes
    for holder in (own, *(ancestor.attributes for ancestor in stored.ancestors)):
        if stored.format == "n5" and holder.get("affineTransform") not in (None, _IDENTITY):
            yield ParsedMetadata(
                "attribute `affineTransform`", fault="an affine map is not supported"
            )
    factors = numbers(own.get("downsamplingFactors"))
    if "pixelResolution" in own:
        yield _of_resolution("attribute `pixelResolution`", own["pixelResolution"], factors)
    elif not (own.keys() & {"resolution", "voxel_size"} or transform_of(stored)):
        yield from _inherited(stored, factors)


def _inherited(stored: StoredArray, factors: Numbers | None) -> Iterator[ParsedMetadata]:
    parent = stored.ancestors[0] if stored.ancestors else None
    level = re.fullmatch(r"s(\d+)", parent.path) if parent else None
    group: Attributes = parent.attributes if parent and level else {}
    key = next((key for key in ("pixelResolution", "resolution") if key in group), None)
    if level and key:
        factors = factors or _factors_in(group, int(level[1]))
        if key == "pixelResolution":
            yield _of_resolution("the group's `pixelResolution`", group[key], factors)
        elif stored.format == "n5":
            yield _of_paintera(group, factors)
    elif factors:
        yield _of_resolution(
            "attribute `downsamplingFactors`", [1] * len(factors), factors, implied=True
        )


def _factors_in(group: Attributes, level: int) -> Numbers | None:
    if table := group.get("scales") or group.get("downsamplingFactors"):
        return numbers(table[level])
    if level > 0:
        raise ValueError(f"the group has a resolution, but no factors for level s{level}")
    return None


def _finest_and_scaled(resolution: Any, factors: Numbers | None) -> tuple[Numbers, Numbers]:
    finest = numbers(resolution) or ()
    if factors and len(factors) != len(finest):
        raise ValueError(f"the factors {list(factors)} do not fit the resolution {resolution}")
    pairs = zip(finest, factors or [1] * len(finest), strict=True)
    return finest, tuple(float(exact(size) * exact(factor)) for size, factor in pairs)


def _of_resolution(
    source: str, resolution: Any, factors: Numbers | None, implied: bool = False
) -> ParsedMetadata:
    fields = resolution if isinstance(resolution, dict) else {"dimensions": resolution}
    finest, size = _finest_and_scaled(fields["dimensions"], factors)
    centre = tuple(float((exact(s) - exact(f)) / 2) for s, f in zip(size, finest, strict=True))
    return reverse(
        ParsedMetadata(
            source,
            voxel_size=size,
            offset=centre,
            units=unit_names(fields.get("unit")),
            centred=True,
            implied_size=implied,
            implied_offset=True,
        )
    )


def _of_paintera(group: Attributes, factors: Numbers | None) -> ParsedMetadata:
    """Parse a group's `resolution` and `offset`. As on an array, the offset is a corner."""
    return reverse(
        ParsedMetadata(
            "the group's `resolution` and `offset`",
            voxel_size=_finest_and_scaled(group["resolution"], factors)[1],
            offset=numbers(group.get("offset")),
            units=unit_names(group.get("units")),
        )
    )
