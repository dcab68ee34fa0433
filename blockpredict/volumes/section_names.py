"""Choosing which files of a folder are its sections, and parsing the numbers in their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from natsort import natsorted, ns

from blockpredict.errors import VolumeError

_NUMBER = re.compile(r"([-+]?\d+(?:\.\d+)?)")
_LAST_WORD = re.compile(r"([A-Z]?[a-z]+|[A-Z]+)[-_=. ]*$")
_AXES = {
    **dict.fromkeys(("c", "ch", "chn", "chan", "channel", "w", "wave", "wavelength"), "c"),
    **dict.fromkeys(("t", "tp", "tm", "time", "timepoint"), "t"),
    **dict.fromkeys(("z", "zpos", "depth", "plane", "slice", "section"), "z"),
}
_COUNTER_PLACES = 9


@dataclass(frozen=True)
class Field:
    """One place in the names that holds a number, with its value in each file."""

    axis: str | None  # t, c or z, if the word before the number says so
    values: tuple[Decimal, ...]
    may_be_negative: bool  # every number follows a hyphen that may be a minus sign


def in_order(files: Sequence[Path]) -> list[Path]:
    """Sort files naturally: 2 before 10. Sorting twice breaks ties the same way everywhere."""
    return natsorted(sorted(files), key=lambda file: file.stem, alg=ns.IGNORECASE)


def without_strays(
    files: Sequence[Path], alike: Callable[[Path, Path], bool]
) -> tuple[list[Path], list[str]]:
    """Return the longest series of names that differ only in numbers, and warn of the rest.

    `alike` tells whether two images have one shape and type.
    """
    series: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        series[pattern_of(file).lower().replace(".tiff", ".tif")].append(file)
    numbered = [group for pattern, group in series.items() if "*" in pattern]
    if not numbered:
        return list(files), []
    sections, *others = sorted(numbered, key=len, reverse=True)
    # Some programs number all files but the first: scan.tif, scan_1.tif, scan_2.tif.
    bare = _NUMBER.sub("", sections[0].stem).strip("_-. ()")
    for other in others + [[file] for file in files if file.stem == bare]:
        # Leaving out a section would move all that follow it.
        if len(other) == len(sections) or alike(sections[0], other[0]):
            raise VolumeError(
                f"holds several series of images: {len(sections)} like {sections[0].name}, and "
                f"{len(other)} like {other[0].name}. Add a pattern to the path, such as "
                f"{pattern_of(sections[0])} for the first, or * for all. If they are channels, "
                "give a list of patterns as the path."
            )
    strays = [file.name for file in in_order(list(set(files) - set(sections)))]
    listed = ", ".join(strays[:5]) + ", ..." * (len(strays) > 5)
    return sections, [f"holds other images, which are left out: {listed}"] if strays else []


def pattern_of(file: Path) -> str:
    return _NUMBER.sub("*", file.stem) + file.suffix


def numbers_in(file: Path) -> list[Decimal]:
    return [Decimal(number) for number in _NUMBER.findall(file.stem)]


def varying_fields(files: Sequence[Path]) -> list[Field]:
    """Return the numbers that every name has, and that are not the same in all."""
    parts = [_NUMBER.split(file.stem.removesuffix(".ome")) for file in files]
    columns = list(zip(*parts, strict=False))
    pairs = zip(columns[::2], columns[1::2], strict=False)
    found = [(texts[0] + numbers[0], _field(texts[0], numbers)) for texts, numbers in pairs]
    varying = [(text, field) for text, field in found if len(set(field.values)) > 1]
    # In sample_C_001, the letter belongs to the name.
    if len(varying) == 1 and re.search(r"(^|[^A-Z])[CTW][-_. ]+\d", varying[0][0]):
        return [replace(varying[0][1], axis=None)]
    return [field for _, field in varying]


def _field(before: str, numbers: Sequence[str]) -> Field:
    word = _LAST_WORD.search(before)
    digits = [number.lstrip("+-") for number in numbers]
    is_time_of_day = before == "T" and len(digits[0]) == 6  # as in 20240131T093000
    axis = _AXES.get(word[1].lower()) if word and not is_time_of_day else None

    # A hyphen in every name only parts the number from the word, unless something else does.
    hyphened = all(number[0] == "-" for number in numbers) and not before.endswith(("_", "="))
    texts = digits if hyphened else numbers
    # 1.9 and 1.10 are two counts, where 1.9 and 1.25 are decimals.
    fractions = [text.partition(".")[2] for text in digits]
    if len(set(map(len, fractions))) > 1 and any(f[1:].endswith("0") for f in fractions):
        texts = [
            f"{text.partition('.')[0]}.{fraction.zfill(_COUNTER_PLACES)}"
            for text, fraction in zip(texts, fractions, strict=True)
        ]
    is_padded = any(re.match(r"0(\d|$)", text) for text in digits)
    return Field(axis, tuple(map(Decimal, texts)), hyphened and axis == "z" and not is_padded)
