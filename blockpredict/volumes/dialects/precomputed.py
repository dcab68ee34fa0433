"""A scale of a neuroglancer `info` file: x first, nanometres, and an offset in its own voxels."""

from collections.abc import Iterator

from blockpredict.volumes.dialects.claim import Claim, numbers
from blockpredict.volumes.stored import StoredArray
from blockpredict.volumes.units import exact


def claims(stored: StoredArray) -> Iterator[Claim]:
    if stored.format != "precomputed":
        return
    scale = stored.attributes["scale"]
    size = numbers(scale["resolution"][::-1]) or ()
    first = scale.get("voxel_offset", [0, 0, 0])[::-1]
    yield Claim(
        f"scale `{scale['key']}` of the `info` file",
        voxel_size=size,
        offset=tuple(float(exact(s) * index) for s, index in zip(size, first, strict=True)),
        units="nm",
    )
