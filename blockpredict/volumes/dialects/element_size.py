"""`element_size_um` (Fiji's HDF5 plugin, PlantSeg): always z, y, x, in micrometres."""

from collections.abc import Iterator

from blockpredict.volumes.dialects.claim import Claim, numbers
from blockpredict.volumes.stored import StoredArray


def claims(stored: StoredArray) -> Iterator[Claim]:
    if size := numbers(stored.attributes.get("element_size_um")):
        yield Claim("attribute `element_size_um`", voxel_size=size, units="um", zyx=True)
