"""The pixel size in a TIFF's resolution tags, or in a slide scanner's description."""

from collections.abc import Iterator

from blockpredict.volumes.dialects.claim import Claim, numbers
from blockpredict.volumes.stored import StoredArray


def claims(stored: StoredArray) -> Iterator[Claim]:
    if not (found := stored.attributes.get("tiff_pixel_size")):
        return
    source, *size = found
    yield Claim(
        source,
        # A tag is a ratio of integers, and often went through float32.
        voxel_size=(1.0, *(float(f"{side:.7g}") for side in numbers(size) or ())),
        units="um",
        zyx=True,
        warning="has no spacing between its sections, so 1 is used"
        if stored.length_of("z") > 1
        else None,
    )
