"""Joining volumes on one grid, such as a file for each stain, as the channels of one volume."""

from collections.abc import Sequence

import numpy as np

from blockpredict.config import VolumeConfig
from blockpredict.config.credentials import without_credentials
from blockpredict.errors import VolumeError
from blockpredict.volumes.alignment import oriented
from blockpredict.volumes.derived import DerivedVolume
from blockpredict.volumes.volume import Source, Volume

_SIZE_TOLERANCE = 1e-6  # relative: one file's may have been through float32
_OFFSET_TOLERANCE = 1e-3  # in voxels


def joined(parts: Sequence[Volume], config: VolumeConfig, key: str) -> Volume:
    """Return all channels of `parts` as one volume.

    Parts are turned to the first one's direction. Each still watches its own file. Closing the
    result closes them.
    """
    first = parts[0]
    parts = [first, *(oriented(part, first.info) for part in parts[1:])]
    for part in parts[1:]:
        _check_same_grid(first, part, config, key)
    every = [part.info for part in parts]
    changed = {
        "location": " + ".join(info.location for info in every),
        "format": " + ".join(info.format for info in every),
        "channels": sum(info.channels for info in every),
        "chunk_shape": tuple(map(max, zip(*(info.chunk_shape for info in every), strict=True))),
        "warnings": tuple(dict.fromkeys(text for info in every for text in info.warnings)),
        "run_id": "+".join(info.run_id for info in every if info.run_id) or None,
        "redone": tuple(box for info in every for box in info.redone),
    }
    whole = DerivedVolume(first.info.model_copy(update=changed), list(map(Source, parts)))
    whole.attributes, whole.ancestors = {}, ()  # the first file's say nothing of the others
    return whole


def _check_same_grid(first: Volume, other: Volume, config: VolumeConfig, key: str) -> None:
    one, two = first.info, other.info

    def check(is_same: bool, name: str, its: object, own: object, fix: str) -> None:
        if not is_same:
            raise VolumeError(
                f"{key}.path lists the channels of one volume, but the {name} is {its} in "
                f"{without_credentials(one.location)} and {own} in "
                f"{without_credentials(two.location)}. {fix}"
            )

    for name, its, own in (
        ("shape", one.shown(one.shape), two.shown(two.shape)),
        ("dtype", one.dtype, two.dtype),
        ("number of time points", first.time_count, other.time_count),
    ):
        check(its == own, name, its, own, "Correct the list, or convert one of them.")
    # The config's numbers are along the first file's axes, and are those of a turned one too.
    compared = [name for name in ("voxel_size", "offset") if not getattr(config, name)]
    for name in compared:
        if name == "offset" and {one.anchor, two.anchor} & {"assumed", "disputed"}:
            continue  # they lie voxel on voxel
        its, own, converted = (
            one.shown(getattr(grid, name)) for grid in (one, two, two.in_units(one.units))
        )
        if name == "offset":
            limits = _OFFSET_TOLERANCE * np.array(one.shown(one.voxel_size))
        else:
            limits = _SIZE_TOLERANCE * np.maximum(its, converted)
        is_same = bool((np.abs(np.subtract(its, converted)) <= limits).all())
        shown = (f"{v} {f.units or ''}".strip() for v, f in ((its, one), (own, two)))
        check(is_same, name, next(shown), next(shown), f"Set {key}.{name} and {key}.units for all.")
