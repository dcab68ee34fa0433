"""What a reader has taken from a file's header, as for MRC, NIfTI or CZI, and axis labels."""

import json
from collections.abc import Iterator

from blockpredict.volumes.metadata import ParsedMetadata, names, numbers
from blockpredict.volumes.stored import StoredArray


def placement(stored: StoredArray) -> Iterator[ParsedMetadata]:
    size, unit = stored.attributes.get("voxel_size_in_header", ((), None))
    if size:
        yield ParsedMetadata(
            f"the {stored.format} header", voxel_size=numbers(size), units=unit, zyx=True
        )
    if isinstance(parsed := stored.attributes.get("origin_in_header"), ParsedMetadata):
        yield parsed


def axis_labels(stored: StoredArray) -> Iterator[ParsedMetadata]:
    """Parse names of axes with no sizes: the format's own, xarray's, HDF5's and ilastik's."""
    if stored.axis_names:
        yield ParsedMetadata(f"the {stored.format} axis names", axes=stored.axis_names)
    for key in ("_ARRAY_DIMENSIONS", "DIMENSION_LABELS"):
        if axes := names(stored.attributes.get(key)):
            yield ParsedMetadata(f"attribute `{key}`", axes=axes)
    if tags := stored.attributes.get("axistags"):
        yield ParsedMetadata(
            "attribute `axistags`", axes=[tag["key"] for tag in json.loads(tags)["axes"]]
        )
