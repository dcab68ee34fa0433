"""ImageJ's calibration: pixels per unit in the TIFF tags, the rest in the description."""

from collections.abc import Iterator

from blockpredict.volumes.dialects.claim import Claim, numbers
from blockpredict.volumes.stored import StoredArray
from blockpredict.volumes.units import canonical_unit, exact

_SCREEN_DPI = (72, 96)
_IMAGEJ_DENOMINATOR = 1_000_000


def claims(stored: StoredArray) -> Iterator[Claim]:
    description = stored.attributes.get("imagej")
    if description is None:
        return
    x, y = (_pixel_size(*stored.attributes.get(f"{axis}Resolution", (1, 1))) for axis in "XY")
    unit = canonical_unit(str(description.get("unit", "")))
    if unit in ("inch", None) and round(1 / x) in _SCREEN_DPI:
        yield Claim("ImageJ calibration", warning=f"has {1 / x:.0f} dpi, which is ignored")
        return
    size = numbers([description.get("spacing", 1), y, x]) or ()
    origin = numbers([description.get(f"{axis}origin", 0) for axis in "zyx"]) or ()
    if size[0] == 0 and origin[0]:
        raise ValueError("`zorigin` counts slices whose `spacing` is 0")
    if unit is None and size == (1, 1, 1) and not any(origin):
        return
    # ImageJ leaves out a spacing of exactly 1, but so does a writer that never knew it.
    unspaced = "spacing" not in description and stored.length_of("z") > 1
    yield Claim(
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
