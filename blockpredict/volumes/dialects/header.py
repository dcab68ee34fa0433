"""The placement that a reader has parsed from a file's header, as for MRC, NIfTI or CZI."""

from collections.abc import Iterator

from blockpredict.volumes.dialects.claim import Claim, numbers
from blockpredict.volumes.stored import StoredArray


def claims(stored: StoredArray) -> Iterator[Claim]:
    size, unit = stored.attributes.get("voxel_size_in_header", ((), None))
    if size:
        yield Claim(f"the {stored.format} header", voxel_size=numbers(size), units=unit, zyx=True)
    if isinstance(claim := stored.attributes.get("origin_in_header"), Claim):
        yield claim
