"""Facts of a volume that an earlier release misread, with no effect on its run's voxels."""

import time
from collections.abc import Callable

from blockpredict.engine.sources import Sources
from blockpredict.plans.plan import Plan
from blockpredict.volumes.sampling import covering_boxes
from blockpredict.volumes.volume import Volume

_PIECE_BYTES = 64 << 20


def with_corrected_facts(
    stored: Plan, fresh: Plan, sources: Sources, report: Callable[[str], None], seconds: float
) -> Plan:
    """The stored plan, with each type and unit as it is read now, if its blocks stay right.

    Telling that for a type means reading the volume, which stops after `seconds`.
    """
    before, after = [*stored.inputs, stored.mask], [*fresh.inputs, fresh.mask]
    if len(before) != len(after):
        return stored
    # With a single unit, no source is converted, so none moves against another.
    has_one_unit = len({source.facts.units for source in after if source} - {None}) == 1
    volumes = [*sources.inputs, sources.mask]
    settings = [*fresh.config.input, fresh.config.mask]
    corrected = []
    for old, new, volume, setting in zip(before, after, volumes, settings, strict=True):
        if old and new and volume and setting:
            update = {}
            if old.facts.units is None and not setting.units and has_one_unit:
                update["units"] = new.facts.units
            # BigDataViewer's HDF5 stores the bits of uint16 as int16.
            was_signed = (old.facts.dtype, new.facts.dtype) == ("int16", "uint16")
            if was_signed and new.facts.format == "hdf5" and _fits_int16(volume, report, seconds):
                update["dtype"] = new.facts.dtype
            old = old.model_copy(update={"facts": old.facts.model_copy(update=update)})
        corrected.append(old)
    return stored.model_copy(update={"inputs": tuple(corrected[:-1]), "mask": corrected[-1]})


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
