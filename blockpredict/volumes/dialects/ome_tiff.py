"""The physical sizes of an OME-TIFF's `Pixels` element, and the annotation of our own outputs.

Stage positions are not offsets: they may be of any point of a plane, along mirrored axes.
"""

import json
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from blockpredict.volumes.dialects.claim import Claim, numbers
from blockpredict.volumes.stored import StoredArray

NAMESPACE = "blockpredict"


def own_attributes(xml: str, pixels: dict[str, str]) -> dict[str, Any]:
    """Parse our annotation. A program that cuts the image keeps it, so its shape must still fit."""
    path = f".//{{*}}MapAnnotation[@Namespace='{NAMESPACE}']/{{*}}Value/{{*}}M"
    entries = ElementTree.fromstring(xml).iterfind(path) if NAMESPACE in xml else ()
    record = {entry.attrib["K"]: json.loads(entry.text or "null") for entry in entries}
    if record.get("shape") != [int(pixels.get(f"Size{axis}", 1)) for axis in "ZYX"]:
        return {}
    return {"blockpredict": record, "direction": record["direction"]}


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
        offset=numbers(stored.attributes.get("blockpredict", {}).get("offset")),
        units=[units["X" if size is None else axis] for axis, size in sizes.items()],
        zyx=True,
        warning=f"has no PhysicalSize{missing[0]}, so 1 is used" if missing else None,
    )
