"""Facts of a volume that an earlier release misread or left out, with no effect on its blocks.

Such a run resumes, and keeps the placement that it began with: its outputs have that, and later
steps have read it.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from blockpredict.config import Config, VolumeConfig
from blockpredict.config.credentials import without_credentials
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.jobs.migrations.samples import Samples
from blockpredict.plans import Plan, SourcePlan
from blockpredict.volumes.sampling import covering_boxes
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.turned import TURNED
from blockpredict.volumes.volume import Volume

_PIECE_BYTES = 64 << 20
_Source = TypeVar("_Source", bound=SourcePlan)


def with_corrected_info(
    stored: Plan, fresh: Plan, sources: Sources, report: Callable[[str], None], seconds: float
) -> Plan:
    """The stored plan, with each type and placement as it is read now, if its blocks stay right.

    Telling that for a type means reading the volume, which stops after `seconds`.
    """
    before, after = [*stored.inputs, stored.mask], [*fresh.inputs, fresh.mask]
    if len(before) != len(after):
        return stored
    pairs = [(old.info, new.info) for old, new in zip(before, after, strict=True) if old and new]
    was, now = (info.as_given for info in pairs[0])
    keeps_placement = _was_unknown(was, now, fresh.config.input[0]) and not _has_moved(pairs)
    volumes = [*sources.inputs, sources.mask]
    corrected = []
    for old, new, volume in zip(before, after, volumes, strict=True):
        if old and new and volume:
            info = old.info.placed_as(new.info) if keeps_placement else old.info
            # BigDataViewer's HDF5 stores the bits of uint16 as int16.
            was_signed = (old.info.dtype, new.info.dtype) == ("int16", "uint16")
            if was_signed and new.info.format == "hdf5" and _fits_int16(volume, report, seconds):
                info = info.model_copy(update={"dtype": new.info.dtype})
            old = old.model_copy(update={"info": info})
        corrected.append(old)
    config = _with_added_threshold(stored, fresh)
    update = {"inputs": tuple(corrected[:-1]), "mask": corrected[-1], "config": config}
    return stored.model_copy(update=update)


def with_placement_of(stored: Plan, resumed: Plan) -> Plan:
    """Return the plan for resuming, with each volume in the place where the run has it."""

    def placed(old: _Source, new: _Source) -> _Source:
        return new.model_copy(update={"info": new.info.placed_as(old.info)})

    inputs = tuple(map(placed, stored.inputs, resumed.inputs))
    mask = stored.mask and resumed.mask and placed(stored.mask, resumed.mask)
    return resumed.model_copy(update={"inputs": inputs, "mask": mask})


def misread_volumes(stored: Plan, fresh: Plan, sources: Sources) -> Iterator[str]:
    """Name each volume whose same bytes now have another type, or a placement that they lacked."""
    samples = Samples.of(stored)
    if samples is None or len(stored.inputs) != len(fresh.inputs):
        return
    for old, new, sample, volume in zip(
        [*stored.inputs, stored.mask],
        [*fresh.inputs, fresh.mask],
        [*samples.inputs, samples.mask],
        [*sources.inputs, sources.mask],
        strict=True,
    ):
        if not (old and new and sample and volume and _is_read_anew(old.info, new.info)):
            continue
        if not list(sample.edits(volume)):
            yield (
                f"{without_credentials(new.info.location)} has the same bytes where it was "
                "sampled. The release that began this run may have misread it: use --overwrite"
            )


def _is_read_anew(old: VolumeInfo, new: VolumeInfo) -> bool:
    return any(
        getattr(old, name) != getattr(new, name)
        and (name == "dtype" or old.origins[name] == "default" != new.origins[name])
        and not new.origins.get(name, "").endswith(f".{name}")
        for name in ("dtype", "voxel_size", "offset", "units")
    )


def _with_added_threshold(stored: Plan, fresh: Plan) -> Config:
    """Accept a new `mask.threshold`. The mask's hashes tell whether it changes what is inside."""
    old, new = stored.config.mask, fresh.config.mask
    if not (old and new) or old.threshold is not None:
        return stored.config
    threshold = new.threshold if stored.first_version > 1 else 0  # version 1 has no hashes
    mask = old.model_copy(update={"threshold": None if new.threshold is None else threshold})
    return stored.config.model_copy(update={"mask": mask})


def _was_unknown(old: VolumeInfo, new: VolumeInfo, setting: VolumeConfig) -> bool:
    """Whether all that differs in the placement was not known before, and is not set by a key."""
    return all(
        getattr(old, name) == getattr(new, name) or (was_unknown and not getattr(setting, name))
        for name, was_unknown in (
            ("voxel_size", old.origins["voxel_size"] == "default"),
            ("offset", old.origins["offset"] == "default"),
            ("units", old.units is None),
        )
    )


def _has_moved(pairs: Sequence[tuple[VolumeInfo, VolumeInfo]]) -> bool:
    """Whether any volume now lies otherwise on the first. Each pair has its old and new info."""
    (old_first, new_first), *others = pairs
    return any(
        new.format.endswith(TURNED)
        or not np.allclose(_relation(old, old_first), _relation(new, new_first), 1e-5, 1e-3)
        for old, new in others
    )


def _relation(other: VolumeInfo, first: VolumeInfo) -> list[tuple[float, float]]:
    """Return the first input's voxel size and corner, in voxels of the other, for each axis."""
    maps = axis_maps(other.as_given, first.as_given)[-min(other.ndim, first.ndim) :]
    # On one voxel size, all that counts is the voxel under a centre.
    return [
        (float(m.ratio), (2 * m.start + 1) // 2 if m.ratio == 1 else float(m.start)) for m in maps
    ]


def _fits_int16(volume: Volume, report: Callable[[str], None], seconds: float) -> bool:
    report(f"Checking that {volume.key} has no value that was misread as negative.")
    count = 1 + volume.roi.size * volume.voxel_bytes // _PIECE_BYTES
    end = time.monotonic() + seconds
    for piece in covering_boxes(volume.info.shape, volume.info.chunk_shape, count):
        if volume.read(piece).max() >= 2**15:
            return False
        if time.monotonic() > end:
            break
    return True
