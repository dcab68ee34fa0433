"""OME-Zarr's `multiscales`, in a group above the array. Translations are of voxel centres."""

import math
import posixpath
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from blockpredict.geometry.units import exact
from blockpredict.storage.zarr import ome_of
from blockpredict.volumes.metadata import ParsedMetadata, lists_x_first, names, numbers, reverse
from blockpredict.volumes.stored import StoredArray, level_in

_SOURCE = "OME-Zarr `multiscales`"
_NEWEST_VERSION = (0, 6)


def finest_level(multiscale: Any) -> str:
    """Return the path of the level with the smallest voxel.

    If a level's scale is unknown, return the first: the specification lists the finest first.
    """
    datasets = multiscale["datasets"]
    try:
        finest = min(datasets, key=_voxel_volume)
    except (ValueError, KeyError, TypeError):
        finest = datasets[0]
    return posixpath.normpath(str(finest["path"])).strip("/")


def _voxel_volume(dataset: Any) -> float:
    steps = list(_steps(dataset.get("coordinateTransformations")))
    if not steps:
        raise ValueError("the level has no scale")
    return float(math.prod(abs(size) for step in steps for size in step.get("scale", ())))


def parse(stored: StoredArray) -> Iterator[ParsedMetadata]:
    for ancestor in stored.ancestors:
        if found := level_in(ancestor):
            break
    else:
        return
    multiscale, dataset = found
    for parsed in _of_level(multiscale, dataset, len(stored.shape)):
        backwards = stored.format == "n5" and lists_x_first(names(multiscale.get("axes")))
        yield reverse(parsed) if backwards else parsed
    version = str(ome_of(ancestor.attributes).get("version") or multiscale.get("version"))
    number = re.match(r"(\d+)\.(\d+)", version)
    if (
        "ome" in ancestor.attributes
        and number
        and tuple(map(int, number.groups())) > _NEWEST_VERSION
    ):
        raise ValueError(f"version {version} is newer than 0.6, the newest that is supported")


def _steps(transforms: Any) -> Iterator[Any]:
    """Yield scales, translations and identities in order, with sequences unpacked."""
    for transform in transforms or ():
        kind = transform["type"]
        if kind == "sequence":
            yield from _steps(transform["transformations"])
        elif kind in ("identity", "scale", "translation"):
            yield transform
        else:
            raise ValueError(f"a transformation of type `{kind}` is not supported")


def _intrinsic_system(multiscale: Any, dataset: Any) -> Any:
    """Return the coordinate system (version 0.6) that a level's transformation maps to."""
    transforms = dataset["coordinateTransformations"]
    if len(transforms) != 1:
        raise ValueError(f"a level has {len(transforms)} transformations, where 0.6 allows one")
    output = transforms[0]["output"]
    name = output["name"] if isinstance(output, dict) else output  # drafts give the bare name
    for system in multiscale["coordinateSystems"]:
        if system["name"] == name:
            return system
    raise ValueError(f"the coordinate system `{name}` is not defined")


def _of_level(multiscale: Any, dataset: Any, rank: int) -> Iterator[ParsedMetadata]:
    shared, warning = multiscale.get("coordinateTransformations"), None
    listed = multiscale.get("axes") or ("tczyx" if rank == 5 else ())  # fixed before version 0.3
    if "coordinateSystems" in multiscale:
        system = _intrinsic_system(multiscale, dataset)
        if shared:  # They are no longer part of a level's placement: they lead to other systems.
            warning = f"is placed in its coordinate system `{system['name']}`, not in its others"
        listed, shared = system["axes"], None
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in listed]
    if axes:
        yield ParsedMetadata(_SOURCE, axes=names(axes), types=[axis.get("type") for axis in axes])

    transforms = [*_steps(dataset.get("coordinateTransformations")), *_steps(shared)]
    if not transforms:
        return
    scale, shift = [Fraction(1)] * rank, [Fraction(0)] * rank
    for transform in transforms:
        kind = transform["type"]
        if kind == "identity":
            continue
        values = [exact(value) for value in numbers(transform[kind]) or ()]
        if len(values) != rank:
            raise ValueError(f"the {kind} {transform[kind]} does not fit {rank} axes")
        if kind == "scale":
            scale = [old * value for old, value in zip(scale, values, strict=True)]
            shift = [old * value for old, value in zip(shift, values, strict=True)]
        else:
            shift = [old + value for old, value in zip(shift, values, strict=True)]
    yield ParsedMetadata(
        _SOURCE,
        voxel_size=tuple(map(float, scale)),
        offset=tuple(map(float, shift)),
        units=[axis.get("unit") for axis in axes] or None,
        centred=True,
        implied_offset=all(transform["type"] != "translation" for transform in transforms),
        warning=warning,
    )
