"""CellMap's (COSEM's) `transform`, on the array or in its group. It gives voxel centres."""

from collections.abc import Iterator
from typing import Any

from blockpredict.volumes.metadata import (
    ParsedMetadata,
    lists_x_first,
    names,
    numbers,
    reverse,
    unit_names,
)
from blockpredict.volumes.stored import StoredArray, level_in


def transform_of(stored: StoredArray) -> dict[str, Any] | None:
    levels = (level[1] for level in map(level_in, stored.ancestors) if level)
    for holder in (stored.attributes, *levels):
        if isinstance(transform := holder.get("transform"), dict):
            return transform
    return None


def parse(stored: StoredArray) -> Iterator[ParsedMetadata]:
    transform = transform_of(stored)
    if transform is None:
        return
    parsed = ParsedMetadata(
        "attribute `transform`",
        axes=names(transform.get("axes")),
        voxel_size=numbers(transform["scale"]),
        offset=numbers(transform.get("translate", [0] * len(transform["scale"]))),
        units=unit_names(transform.get("units")),
        centred=True,
        implied_offset="translate" not in transform,
    )
    # Java writers list x first in N5 without saying so.
    default = "F" if stored.format == "n5" and lists_x_first(parsed.axes) else "C"
    order = transform.get("ordering", transform.get("order", default))
    if order not in ("C", "F"):
        raise ValueError(f"the ordering {order!r} is neither C nor F")
    yield reverse(parsed) if order == "F" else parsed
