"""What a TIFF's tags and descriptions say about its image: sizes, times and values."""

from dataclasses import replace
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from blockpredict.errors import VolumeError
from blockpredict.formats.common.images import palette_doubts
from blockpredict.formats.metadata.tiff import own_attributes
from blockpredict.volumes.stored import Doubt, StoredArray

_MICROMETRES = {2: 25400, 3: 10000, 4: 1000, 5: 1}  # in each `ResolutionUnit`
# Programs write these for screens and printers, whatever the image shows.
_DEFAULT_DPI = (1, 72, 75, 96, 100, 120, 144, 150, 180, 200, 240, 300, 350, 400, 600, 1200)
_DEFAULT_IN_ANY_UNIT = (1, 72, 96, 300)
_POLYNOMIALS = range(4)  # ImageJ's numbers for its calibration functions of degree 1 to 4
_NO_FUNCTION = 20
_SIGNED = [-32768, 1]


def with_header(
    stored: StoredArray, tiff: tifffile.TiffFile, page: tifffile.TiffPage, image: int
) -> StoredArray:
    """Add the metadata of the file's image with this number, whose first page is `page`."""
    doubts = (*stored.doubts, *_doubts(tiff, page))
    stored = replace(stored, attributes=_attributes(tiff, page, image), doubts=doubts)
    return _calibrated(stored, tiff.imagej_metadata or {})


def _attributes(tiff: tifffile.TiffFile, page: tifffile.TiffPage, image: int) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    if tiff.ome_metadata:
        found = ElementTree.fromstring(tiff.ome_metadata).iterfind("{*}Image/{*}Pixels")
        # tifffile makes no series of an image that has no planes.
        pixels = [element for element in found if element.find("{*}TiffData") is not None]
        if image < len(pixels):
            own = pixels[image]
            attributes = {"ome_pixels": dict(own.attrib), "time_in_header": _ome_time(own)}
            if "PhysicalSizeX" in own.attrib:
                return attributes | own_attributes(tiff.ome_metadata, own.attrib)
    elif described := tiff.imagej_metadata:
        tags = {name: page.tags.valueof(name, (1, 1)) for name in ("XResolution", "YResolution")}
        time = described.get("finterval"), described.get("tunit", "s")
        attributes = {"time_in_header": time}
        if {"unit", "spacing"} & set(described) or not _pixel_size(tiff, page):
            return {"imagej": described, **tags, **attributes}
    return attributes | {"tiff_pixel_size": _pixel_size(tiff, page)}


def _ome_time(pixels: ElementTree.Element) -> tuple[Any, str]:
    """Return the time of each time point's first plane, or else the step; and the unit."""
    firsts = {
        int(plane.get("TheT", 0)): plane
        for plane in pixels.iterfind("{*}Plane[@TheZ='0'][@TheC='0'][@DeltaT]")
    }
    step = pixels.get("TimeIncrement")
    times = [firsts[time].get("DeltaT") for time in sorted(firsts)]
    if len(times) != int(pixels.get("SizeT", 1)) or (step and not _follow(times, float(step))):
        return step, pixels.get("TimeIncrementUnit", "s")
    unit = firsts[0].get("DeltaTUnit", "s") if 0 in firsts else "s"
    return times, unit


def _follow(times: list[Any], step: float) -> bool:
    """Return whether the times rise by exactly this step, so that they only add its start."""
    return len(times) > 1 and np.allclose(np.diff(np.array(times, float)), step)


def _pixel_size(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> tuple[str, Any, Any] | None:
    """Return where the file states a pixel's size, and its height and width in micrometres."""
    if page.is_svs:
        pairs = (item.partition("=") for item in page.description.split("|"))
        if size := {name.strip(): value for name, _, value in pairs}.get("MPP"):
            return "Aperio's `MPP`", size.replace(",", "."), size.replace(",", ".")
    scan = (tiff.fei_metadata or {}).get("Scan", {})
    if scan.get("PixelHeight") and scan.get("PixelWidth"):
        return "FEI's `PixelWidth`", scan["PixelHeight"] * 1e6, scan["PixelWidth"] * 1e6
    unit = _MICROMETRES.get(page.resolutionunit)
    tags = [page.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "YX"]
    if not unit or not all(isinstance(tag, tuple) and len(tag) == 2 and all(tag) for tag in tags):
        return None
    y, x = (pixels / length for pixels, length in tags)
    if x in _DEFAULT_IN_ANY_UNIT or np.isclose(x * 25400 / unit, _DEFAULT_DPI, rtol=0.002).any():
        return None
    return "the TIFF's resolution tags", unit / y, unit / x


def _doubts(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> list[Doubt]:
    doubts = []
    if (orientation := int(page.tags.valueof("Orientation", 1))) in range(2, 9):
        text = f"has the orientation {orientation}, by which only some programs turn or mirror it"
        doubts.append(Doubt(text, "axes"))
    # To ImageJ, both are only ways to show the values.
    if not tiff.is_imagej and page.bitspersample > 1:
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            text = "stores white as 0 (MINISWHITE), and only some programs invert such values"
            doubts.append(Doubt(text, "normalize"))
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            colours = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
            doubts.extend(palette_doubts(colours.T))
    return doubts


def _calibrated(stored: StoredArray, description: dict[str, Any]) -> StoredArray:
    """Apply ImageJ's function from stored numbers to the values that they stand for."""
    function = description.get("cf", _NO_FUNCTION)
    # ImageJ calibrates only its own integer types. It shifts signed ones to those first.
    if function == _NO_FUNCTION or stored.dtype.name not in ("uint8", "uint16"):
        return stored
    names = [f"c{power}" for power in range(function + 2)] if function in _POLYNOMIALS else []
    if not names or not all(name in description for name in names):
        raise VolumeError(
            f"has ImageJ's calibration function {function}, which is not supported. Apply it by "
            "converting the image to 32-bit in ImageJ, or remove it in Analyze > Calibrate."
        )
    terms = [float(description[name]) for name in names]
    if terms == [0, 1]:
        return stored
    is_signed = terms == _SIGNED and stored.dtype.name == "uint16"
    values = np.polynomial.polynomial.polyval(np.arange(2 ** (8 * stored.dtype.itemsize)), terms)
    table = values.astype("int16" if is_signed else "float32")
    return replace(stored, dtype=table.dtype, read=lambda slices: table[stored.read(slices)])
