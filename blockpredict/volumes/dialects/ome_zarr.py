"""OME-Zarr's `multiscales`, in a group above the array. Translations are of voxel centres."""

import posixpath
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from blockpredict.volumes.dialects.claim import Claim, lists_x_first, names, numbers, reverse
from blockpredict.volumes.stored import Ancestor, Attributes, StoredArray
from blockpredict.volumes.units import exact


def multiscales_of(attributes: Attributes) -> list[Any]:
    holder = attributes.get("ome")
    found = (holder if isinstance(holder, dict) else attributes).get("multiscales")
    return [entry for entry in found if isinstance(entry, dict)] if isinstance(found, list) else []


def level_in(ancestor: Ancestor) -> tuple[Any, Any] | None:
    """The multiscale and the entry of `datasets` that list the array, if this group has them."""
    for multiscale in multiscales_of(ancestor.attributes):
        for dataset in multiscale.get("datasets", ()):
            if posixpath.normpath(str(dataset["path"])).strip("/") == ancestor.path:
                return multiscale, dataset
    return None


def claims(stored: StoredArray) -> Iterator[Claim]:
    found = next(filter(None, map(level_in, stored.ancestors)), None)
    if found is None:
        return
    multiscale, dataset = found
    for claim in _level_claims(multiscale, dataset, len(stored.shape)):
        backwards = stored.format == "n5" and lists_x_first(names(multiscale.get("axes")))
        yield reverse(claim) if backwards else claim


def _level_claims(multiscale: Any, dataset: Any, rank: int) -> Iterator[Claim]:
    source = "OME-Zarr `multiscales`"
    listed = multiscale.get("axes") or ("tczyx" if rank == 5 else ())  # fixed before version 0.3
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in listed]
    if axes:
        yield Claim(source, axes=names(axes), types=[axis.get("type") for axis in axes])

    transforms = [
        *(dataset.get("coordinateTransformations") or ()),
        *(multiscale.get("coordinateTransformations") or ()),
    ]
    if not transforms:
        return
    scale, shift = [Fraction(1)] * rank, [Fraction(0)] * rank
    for transform in transforms:
        kind = transform["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation"):
            raise ValueError(f"a transformation of type `{kind}` is not supported")
        values = [exact(value) for value in numbers(transform[kind]) or ()]
        if len(values) != rank:
            raise ValueError(f"the {kind} {transform[kind]} does not fit {rank} axes")
        if kind == "scale":
            scale = [old * value for old, value in zip(scale, values, strict=True)]
            shift = [old * value for old, value in zip(shift, values, strict=True)]
        else:
            shift = [old + value for old, value in zip(shift, values, strict=True)]
    yield Claim(
        source,
        voxel_size=tuple(map(float, scale)),
        offset=tuple(map(float, shift)),
        units=[axis.get("unit") for axis in axes] or None,
        centred=True,
        implied_offset=all(transform["type"] != "translation" for transform in transforms),
    )
