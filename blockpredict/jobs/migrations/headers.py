"""Facts of a volume that an earlier release misread or left out, with no effect on its blocks.

Such a run resumes, and keeps the placement that it began with: its outputs have that, and later
steps have read it.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np

from blockpredict.config import Config, VolumeConfig
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.volume_info import FULL_HEADERS_VERSION, VolumeFacts
from blockpredict.plans import Plan
from blockpredict.volumes.sampling import covering_boxes
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.turned import TURNED
from blockpredict.volumes.volume import Volume

_PIECE_BYTES = 64 << 20


def with_corrected_facts(
    stored: Plan, fresh: Plan, sources: Sources, report: Callable[[str], None], seconds: float
) -> Plan:
    """The stored plan, with each type and placement as it is read now, if its blocks stay right.

    Telling that for a type means reading the volume, which stops after `seconds`.
    """
    before, after = [*stored.inputs, stored.mask], [*fresh.inputs, fresh.mask]
    if len(before) != len(after):
        return stored
    pairs = [(old.facts, new.facts) for old, new in zip(before, after, strict=True) if old and new]
    keeps_placement = (
        stored.first_version < FULL_HEADERS_VERSION
        and _was_unknown(pairs[0][0].as_given, pairs[0][1].as_given, fresh.config.input[0])
        and not _has_moved(pairs)
    )
    volumes = [*sources.inputs, sources.mask]
    corrected = []
    for old, new, volume in zip(before, after, volumes, strict=True):
        if old and new and volume:
            facts = old.facts.placed_as(new.facts) if keeps_placement else old.facts
            # BigDataViewer's HDF5 stores the bits of uint16 as int16.
            was_signed = (old.facts.dtype, new.facts.dtype) == ("int16", "uint16")
            if was_signed and new.facts.format == "hdf5" and _fits_int16(volume, report, seconds):
                facts = facts.model_copy(update={"dtype": new.facts.dtype})
            old = old.model_copy(update={"facts": facts})
        corrected.append(old)
    config = _with_added_threshold(stored, fresh)
    update = {"inputs": tuple(corrected[:-1]), "mask": corrected[-1], "config": config}
    return stored.model_copy(update=update)


def facts_to_go_on_with(stored: Plan, old: VolumeFacts, new: VolumeFacts) -> VolumeFacts:
    """Return a volume's facts for a run that resumes."""
    return new.placed_as(old) if stored.first_version < FULL_HEADERS_VERSION else new


def _with_added_threshold(stored: Plan, fresh: Plan) -> Config:
    """Accept a new `mask.threshold`. The mask's hashes tell whether it changes what is inside."""
    old, new = stored.config.mask, fresh.config.mask
    if not (old and new) or old.threshold is not None:
        return stored.config
    threshold = new.threshold if stored.first_version > 1 else 0  # version 1 has no hashes
    mask = old.model_copy(update={"threshold": None if new.threshold is None else threshold})
    return stored.config.model_copy(update={"mask": mask})


def _was_unknown(old: VolumeFacts, new: VolumeFacts, setting: VolumeConfig) -> bool:
    """Whether all that differs in the placement was not known before, and is not set by a key."""
    return all(
        getattr(old, name) == getattr(new, name) or (was_unknown and not getattr(setting, name))
        for name, was_unknown in (
            ("voxel_size", old.origins["voxel_size"] == "default"),
            ("offset", old.origins["offset"] == "default"),
            ("units", old.units is None),
        )
    )


def _has_moved(pairs: Sequence[tuple[VolumeFacts, VolumeFacts]]) -> bool:
    """Whether any volume now lies otherwise on the first. Each pair has its old and new facts."""
    (old_first, new_first), *others = pairs
    return any(
        new.format.endswith(TURNED)
        or not np.allclose(_relation(old, old_first), _relation(new, new_first), 1e-5, 1e-3)
        for old, new in others
    )


def _relation(other: VolumeFacts, first: VolumeFacts) -> list[tuple[float, float]]:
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
    for piece in covering_boxes(volume.facts.shape, volume.facts.chunk_shape, count):
        if volume.read(piece).max() >= 2**15:
            return False
        if time.monotonic() > end:
            break
    return True
