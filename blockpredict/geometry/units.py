"""Units of length, and arithmetic that keeps decimals as people wrote them."""

from fractions import Fraction

from blockpredict.errors import VolumeError

# Symbol: nanometres, and the name that OME-Zarr uses.
_UNITS = {
    "fm": (Fraction(1, 10**6), "femtometer"),
    "pm": (Fraction(1, 1000), "picometer"),
    "angstrom": (Fraction(1, 10), "angstrom"),
    "nm": (Fraction(1), "nanometer"),
    "um": (Fraction(10**3), "micrometer"),
    "mm": (Fraction(10**6), "millimeter"),
    "cm": (Fraction(10**7), "centimeter"),
    "inch": (Fraction(254 * 10**5), "inch"),
    "dm": (Fraction(10**8), "decimeter"),
    "foot": (Fraction(3048 * 10**5), "foot"),
    "m": (Fraction(10**9), "meter"),
    "km": (Fraction(10**12), "kilometer"),
}
KNOWN_UNITS = tuple(_UNITS)

# Keys are case-folded, which also turns the micro sign into a mu.
_SPELLINGS: dict[str, str | None] = {
    **dict.fromkeys(("", "pixel", "px", "voxel", "none", "a.u.", "au", "unit", "index")),
    **{symbol: symbol for symbol in _UNITS},
    **{name: symbol for symbol, (_, name) in _UNITS.items()},
    **{name.replace("meter", "metre"): symbol for symbol, (_, name) in _UNITS.items()},
    **dict.fromkeys(("micron", "\N{GREEK SMALL LETTER MU}m", "\\u00b5m"), "um"),
    **dict.fromkeys(("å", "a", "ångström", "\\u00c5"), "angstrom"),
    **dict.fromkeys(("in", "inches"), "inch"),
    **dict.fromkeys(("ft", "feet"), "foot"),
}


def canonical_unit(text: str | None) -> str | None:
    """Return a unit's symbol, or None for pixels and no unit. Unknown names are unchanged."""
    name = (text or "").strip()
    folded = name.casefold()
    # The plural of a symbol is another unit: `ms` is not metres.
    singular = folded.removesuffix("s") if len(folded) > 3 else folded
    return _SPELLINGS.get(folded, _SPELLINGS.get(singular, name))


def ome_unit(symbol: str | None) -> str | None:
    return _UNITS[symbol][1] if symbol in _UNITS else None


def exact(value: float) -> Fraction:
    """Return the decimal that a float prints as, as a fraction: 0.1 is one tenth."""
    return Fraction(repr(float(value)))


def convert(value: float, source: str | None, target: str | None) -> float:
    """Convert a length to another unit. If either unit is None, the value is unchanged."""
    source, target = canonical_unit(source), canonical_unit(target)
    if source is None or target is None or source == target:
        return float(value)
    if source not in _UNITS or target not in _UNITS:
        raise VolumeError(
            f"Lengths in `{source}` can't be converted to `{target}`. "
            f"Set the volume's `units` to one of {', '.join(KNOWN_UNITS)}."
        )
    return float(exact(value) * _UNITS[source][0] / _UNITS[target][0])
