"""The attributes of daisy, gunpowder, DaCapo, CREMI and funlib.persistence.

These are `resolution`, `offset` and `axes`, and funlib.persistence's `voxel_size`, `axis_names`,
`types` and `units`. The offset is the corner, in world units.
"""

from collections.abc import Iterator
from dataclasses import replace

from blockpredict.volumes.dialects.claim import (
    Claim,
    lists_x_first,
    names,
    numbers,
    reverse,
    unit_names,
)
from blockpredict.volumes.stored import StoredArray


def claims(stored: StoredArray) -> Iterator[Claim]:
    attributes = stored.attributes
    labels = {key: names(attributes.get(key)) for key in ("axis_names", "axes")}
    axes = labels["axis_names"] or labels["axes"]
    for claim in _as_listed(stored, labels):
        if stored.format != "n5":
            yield claim
        elif not axes or lists_x_first(axes):
            yield _with_order_doubt(reverse(claim), named=bool(axes))
        elif claim.axes:
            # Java and Python writers mean opposite things by z, y, x. Yield both, to conflict.
            yield replace(claim, source=f"{claim.source} read as numpy's order")
            yield replace(reverse(claim), source=f"{claim.source} read as N5's order")
        else:
            yield replace(claim, zyx=True)


def _as_listed(stored: StoredArray, labels: dict[str, tuple[str, ...] | None]) -> Iterator[Claim]:
    attributes = stored.attributes
    types = names(attributes.get("types"))
    for key, axes in labels.items():
        if axes:
            yield Claim(f"attribute `{key}`", axes=axes, types=types, channels_first=True)
    if types and not any(labels.values()):
        yield Claim("attribute `types`", axes=[""] * len(types), types=types)

    units = unit_names(attributes.get("units", attributes.get("unit")))
    for key in ("voxel_size", "resolution"):
        if size := numbers(attributes.get(key)):
            doubt = None
            if any(factor != 1 for factor in attributes.get("downsamplingFactors") or ()):
                doubt = "writers differ on whether `downsamplingFactors` apply to it"
            yield Claim(
                f"attribute `{key}`",
                voxel_size=size,
                units=units,
                channels_first=True,
                unclear_size=doubt,
            )
    if offset := numbers(attributes.get("offset")):
        yield Claim("attribute `offset`", offset=offset, units=units, channels_first=True)
    # Other programs mean other things by this name.
    if "blockpredict" in attributes and (rows := attributes.get("direction")):
        yield Claim("attribute `direction`", direction=[numbers(row) or () for row in rows])


def _with_order_doubt(claim: Claim, named: bool) -> Claim:
    """Mark an N5 voxel size with no axis names as unclear, if it looks like z, y, x."""
    size = claim.voxel_size
    if named or not size or len(size) != 3 or not size[0] == size[1] < size[2]:
        return claim
    return replace(
        claim,
        unclear_size="N5 lists x first, which would be the coarsest axis, so it may be in z, y, x",
    )
