"""Joining volumes on one grid, such as a file for each stain, as the channels of one volume."""

from collections.abc import Sequence

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import VolumeConfig
from blockpredict.config.credentials import without_credentials
from blockpredict.errors import VolumeError
from blockpredict.volumes.alignment import oriented
from blockpredict.volumes.stored import Slices, StoredArray, shape_of
from blockpredict.volumes.volume import Source, Volume

_SIZE_TOLERANCE = 1e-6  # relative: one file's may have been through float32
_OFFSET_TOLERANCE = 1e-3  # in voxels


def joined(parts: Sequence[Volume], config: VolumeConfig, key: str) -> Volume:
    """Return all channels of `parts` as one volume.

    Parts are turned to the first one's direction. Each still watches its own file. Closing the
    result closes them.
    """
    first = parts[0]
    parts = [first, *(oriented(part, first.facts) for part in parts[1:])]
    for part in parts[1:]:
        _check_same_grid(first, part, config, key)
    every = [part.facts for part in parts]
    starts = np.cumsum([0, *(facts.channels for facts in every)]).tolist()
    chunk = tuple(map(max, zip(*(facts.chunk_shape for facts in every), strict=True)))

    def read(slices: Slices) -> np.ndarray:
        time, channels, *space = slices
        roi = Roi([axis.start for axis in space], shape_of(tuple(space)))
        voxels = [
            part.at_time(time.start).read(roi)[
                max(channels.start - begin, 0) : channels.stop - begin
            ]
            for part, begin, end in zip(parts, starts, starts[1:], strict=False)
            if begin < channels.stop and channels.start < end
        ]
        return np.concatenate(voxels)[np.newaxis]

    def close() -> None:
        for part in parts:
            part.close()

    stored = StoredArray(
        format=" + ".join(facts.format for facts in every),
        shape=(first.time_count, starts[-1], *first.facts.shape),
        dtype=first.dtype,
        read=read,
        chunks=(1, 1, *chunk),
        close=close,
    )
    changed = {
        "location": " + ".join(facts.location for facts in every),
        "format": stored.format,
        "channels": starts[-1],
        "chunk_shape": chunk,
        "warnings": tuple(dict.fromkeys(text for facts in every for text in facts.warnings)),
        "run_id": "+".join(facts.run_id for facts in every if facts.run_id) or None,
        "redone": tuple(box for facts in every for box in facts.redone),
    }
    facts = first.facts.model_copy(update=changed)
    positions = {role: axis for axis, role in enumerate("tczyx")}
    sources = [Source(part) for part in parts]
    return Volume(stored, facts, key, positions, tuple(range(starts[-1])), first.time, sources)


def _check_same_grid(first: Volume, other: Volume, config: VolumeConfig, key: str) -> None:
    one, two = first.facts, other.facts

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
