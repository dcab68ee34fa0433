"""Names of axes with no sizes: the format's own, xarray's, HDF5's and ilastik's."""

import json
from collections.abc import Iterator

from blockpredict.volumes.dialects.claim import Claim, names
from blockpredict.volumes.stored import StoredArray


def claims(stored: StoredArray) -> Iterator[Claim]:
    if stored.axis_names:
        yield Claim(f"the {stored.format} axis names", axes=stored.axis_names)
    for key in ("_ARRAY_DIMENSIONS", "DIMENSION_LABELS"):
        if axes := names(stored.attributes.get(key)):
            yield Claim(f"attribute `{key}`", axes=axes)
    if tags := stored.attributes.get("axistags"):
        yield Claim("attribute `axistags`", axes=[tag["key"] for tag in json.loads(tags)["axes"]])
