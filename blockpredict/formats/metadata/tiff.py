"""A TIFF's voxel size: by ImageJ's calibration, by OME-XML, or by its tags."""

import json
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from blockpredict.geometry.units import canonical_unit, exact
from blockpredict.volumes.metadata import ParsedMetadata, numbers
from blockpredict.volumes.stored import StoredArray

NAMESPACE = "blockpredict"  # of our annotation in OME-XML
_SCREEN_DPI = (72, 96)
_IMAGEJ_DENOMINATOR = 1_000_000


def imagej(stored: StoredArray) -> Iterator[ParsedMetadata]:
    """Parse pixels per unit in the tags, and the rest in ImageJ's description."""
    description = stored.attributes.get("imagej")
    if description is None:
        return
    x, y = (_pixel_size(*stored.attributes.get(f"{axis}Resolution", (1, 1))) for axis in "XY")
    unit = canonical_unit(str(description.get("unit", "")))
    if unit in ("inch", None) and round(1 / x) in _SCREEN_DPI:
        yield ParsedMetadata("ImageJ calibration", warning=f"has {1 / x:.0f} dpi, which is ignored")
        return
    size = numbers([description.get("spacing", 1), y, x]) or ()
    origin = numbers([description.get(f"{axis}origin", 0) for axis in "zyx"]) or ()
    if size[0] == 0 and origin[0]:
        raise ValueError("`zorigin` counts slices whose `spacing` is 0")
    if unit is None and size == (1, 1, 1) and not any(origin):
        return
    # ImageJ leaves out a spacing of exactly 1, but so does a writer that never knew it.
    unspaced = "spacing" not in description and stored.length_of("z") > 1
    yield ParsedMetadata(
        "ImageJ calibration",
        voxel_size=size,
        offset=tuple(float(-exact(o) * exact(s)) for o, s in zip(origin, size, strict=True)),
        units=[description.get("zunit", unit), description.get("yunit", unit), unit],
        zyx=True,
        warning="has no `spacing` between its slices, so 1 is used" if unspaced else None,
    )


def _pixel_size(pixels: int, length: int) -> float:
    """Return the shortest decimal that fits a resolution tag.

    ImageJ truncates a resolution such as 1 / 0.108 to six places.
    """
    if not pixels or not length:
        raise ValueError(f"the resolution is {pixels}/{length} pixels per unit")
    for digits in range(1, 12):
        size = float(f"{length / pixels:.{digits}g}")
        slack = 1 if length == _IMAGEJ_DENOMINATOR else pixels * 1e-9
        if abs(length / size - pixels) < slack:
            return size
    return length / pixels


def ome_xml(stored: StoredArray) -> Iterator[ParsedMetadata]:
    """Parse the physical sizes of the `Pixels` element.

    Stage positions are not offsets: they may be of any point of a plane, along mirrored axes.
    """
    pixels = stored.attributes.get("ome_pixels") or {}
    sizes = {axis: pixels.get(f"PhysicalSize{axis}") for axis in "ZYX"}
    if not any(sizes.values()):
        return
    units = {axis: pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "ZYX"}
    missing = [a for a, size in sizes.items() if size is None and stored.length_of(a.lower()) > 1]
    yield ParsedMetadata(
        "OME-XML",
        voxel_size=numbers([1 if size is None else size for size in sizes.values()]),
        offset=numbers(stored.attributes.get("blockpredict", {}).get("offset")),
        units=[units["X" if size is None else axis] for axis, size in sizes.items()],
        zyx=True,
        warning=f"has no PhysicalSize{missing[0]}, so 1 is used" if missing else None,
    )


def own_attributes(xml: str, pixels: dict[str, str]) -> dict[str, Any]:
    """Parse our annotation. A program that cuts the image keeps it, so its shape must still fit."""
    path = f".//{{*}}MapAnnotation[@Namespace='{NAMESPACE}']/{{*}}Value/{{*}}M"
    entries = ElementTree.fromstring(xml).iterfind(path) if NAMESPACE in xml else ()
    record = {entry.attrib["K"]: json.loads(entry.text or "null") for entry in entries}
    if record.get("shape") != [int(pixels.get(f"Size{axis}", 1)) for axis in "ZYX"]:
        return {}
    return {"blockpredict": record, "direction": record["direction"]}


def tags(stored: StoredArray) -> Iterator[ParsedMetadata]:
    """Parse the pixel size in the resolution tags, or in a slide scanner's description."""
    if not (found := stored.attributes.get("tiff_pixel_size")):
        return
    source, *size = found
    yield ParsedMetadata(
        source,
        # A tag is a ratio of integers, and often went through float32.
        voxel_size=(1.0, *(float(f"{side:.7g}") for side in numbers(size) or ())),
        units="um",
        zyx=True,
        warning="has no spacing between its sections, so 1 is used"
        if stored.length_of("z") > 1
        else None,
    )
