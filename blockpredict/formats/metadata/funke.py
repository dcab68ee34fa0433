"""The attributes of daisy, gunpowder, DaCapo, CREMI and funlib.persistence.

These are `resolution`, `offset` and `axes`, and funlib.persistence's `voxel_size`, `axis_names`,
`types` and `units`. The offset is the corner, in world units.
"""

from collections.abc import Iterator
from dataclasses import replace

from blockpredict.volumes.metadata import (
    ParsedMetadata,
    lists_x_first,
    names,
    numbers,
    reverse,
    unit_names,
)
from blockpredict.volumes.stored import StoredArray


def parse(stored: StoredArray) -> Iterator[ParsedMetadata]:
    attributes = stored.attributes
    labels = {key: names(attributes.get(key)) for key in ("axis_names", "axes")}
    axes = labels["axis_names"] or labels["axes"]
    for parsed in _as_listed(stored, labels):
        if stored.format != "n5":
            yield parsed
        elif not axes or lists_x_first(axes):
            yield _with_order_doubt(reverse(parsed), named=bool(axes))
        elif parsed.axes:
            # Java and Python writers mean opposite things by z, y, x. Yield both, to conflict.
            yield replace(parsed, source=f"{parsed.source} read as numpy's order")
            yield replace(reverse(parsed), source=f"{parsed.source} read as N5's order")
        else:
            yield replace(parsed, zyx=True)


def _as_listed(
    stored: StoredArray, labels: dict[str, tuple[str, ...] | None]
) -> Iterator[ParsedMetadata]:
    attributes = stored.attributes
    types = names(attributes.get("types"))
    for key, axes in labels.items():
        if axes:
            yield ParsedMetadata(f"attribute `{key}`", axes=axes, types=types, channels_first=True)
    if types and not any(labels.values()):
        yield ParsedMetadata("attribute `types`", axes=[""] * len(types), types=types)

    units = unit_names(attributes.get("units", attributes.get("unit")))
    for key in ("voxel_size", "resolution"):
        if size := numbers(attributes.get(key)):
            doubt = None
            if any(factor != 1 for factor in attributes.get("downsamplingFactors") or ()):
                doubt = "writers differ on whether `downsamplingFactors` apply to it"
            yield ParsedMetadata(
                f"attribute `{key}`",
                voxel_size=size,
                units=units,
                channels_first=True,
                unclear_size=doubt,
            )
    if offset := numbers(attributes.get("offset")):
        yield ParsedMetadata("attribute `offset`", offset=offset, units=units, channels_first=True)
    # Other programs mean other things by this name.
    if "blockpredict" in attributes and (rows := attributes.get("direction")):
        yield ParsedMetadata(
            "attribute `direction`", direction=[numbers(row) or () for row in rows]
        )


def _with_order_doubt(parsed: ParsedMetadata, named: bool) -> ParsedMetadata:
    """Mark an N5 voxel size with no axis names as unclear, if it looks like z, y, x."""
    size = parsed.voxel_size
    if named or not size or len(size) != 3 or not size[0] == size[1] < size[2]:
        return parsed
    return replace(
        parsed,
        unclear_size="N5 lists x first, which would be the coarsest axis, so it may be in z, y, x",
    )
