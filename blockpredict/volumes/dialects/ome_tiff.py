"""The physical sizes of an OME-TIFF's `Pixels` element. Stage positions are not offsets."""

from collections.abc import Iterator

from blockpredict.volumes.dialects.claim import Claim, numbers
from blockpredict.volumes.stored import StoredArray


def claims(stored: StoredArray) -> Iterator[Claim]:
    pixels = stored.attributes.get("ome_pixels") or {}
    sizes = {axis: pixels.get(f"PhysicalSize{axis}") for axis in "ZYX"}
    if not any(sizes.values()):
        return
    units = {axis: pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "ZYX"}
    missing = [a for a, size in sizes.items() if size is None and stored.length_of(a.lower()) > 1]
    yield Claim(
        "OME-XML",
        voxel_size=numbers([1 if size is None else size for size in sizes.values()]),
        units=[units["X" if size is None else axis] for axis, size in sizes.items()],
        zyx=True,
        warning=f"has no PhysicalSize{missing[0]}, so 1 is used" if missing else None,
    )
