"""A scale of a neuroglancer `info` file: x first, nanometres, and an offset in its own voxels."""

from collections.abc import Iterator

from blockpredict.geometry.units import exact
from blockpredict.volumes.metadata import ParsedMetadata, numbers
from blockpredict.volumes.stored import StoredArray

# Our own key of `info`: nanometres in x, y, z to add to every scale's offset.
TRANSLATION = "blockpredict_translation"


def parse(stored: StoredArray) -> Iterator[ParsedMetadata]:
    if stored.format != "precomputed" or "scale" not in stored.attributes:
        return
    scale = stored.attributes["scale"]
    size = numbers(scale["resolution"][::-1]) or ()
    first = scale.get("voxel_offset", [0, 0, 0])[::-1]
    rows = zip(size, first, stored.attributes.get(TRANSLATION, [0, 0, 0])[::-1], strict=True)
    yield ParsedMetadata(
        f"scale `{scale['key']}` of the `info` file",
        voxel_size=size,
        offset=tuple(float(exact(side) * index + exact(moved)) for side, index, moved in rows),
        units="nm",
    )
