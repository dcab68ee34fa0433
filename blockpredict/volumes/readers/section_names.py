"""Choosing which files of a folder are its sections, and their order."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from natsort import natsorted, ns

from blockpredict.errors import VolumeError

_NUMBER = re.compile(r"\d+")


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
        series[_pattern(file).lower().replace(".tiff", ".tif")].append(file)
    numbered = [group for pattern, group in series.items() if "*" in pattern]
    if not numbered:
        return list(files), []
    sections, *others = sorted(numbered, key=len, reverse=True)
    for other in others:
        # Leaving out a section would move all that follow it.
        if len(other) == len(sections) or alike(sections[0], other[0]):
            raise VolumeError(
                f"holds several series of images: {len(sections)} like {sections[0].name}, and "
                f"{len(other)} like {other[0].name}. Add a pattern to the path, such as "
                f"{_pattern(sections[0])} for the first, or * for all."
            )
    strays = [file.name for file in in_order(list(set(files) - set(sections)))]
    listed = ", ".join(strays[:5]) + ", ..." * (len(strays) > 5)
    return sections, [f"holds other images, which are left out: {listed}"] if strays else []


def numbering_doubts(files: Sequence[Path]) -> list[str]:
    """Return a warning if the numbers in the names suggest a lost section or several stacks."""
    rows = [[int(digits) for digits in _NUMBER.findall(file.stem)] for file in files]
    if len({len(row) for row in rows}) > 1:
        return []
    varying = [column for column in zip(*rows, strict=True) if len(set(column)) > 1]
    if not varying:
        return []
    counters = [column for column in varying if len(set(column)) == len(files)]
    if not counters:
        return [
            f"has names whose numbers repeat ({files[0].name}, {files[1].name}, ...), and each is "
            "taken as a section. If they are channels or tiles, add a pattern with * to the path"
        ]
    # A name may hold a time of day as well, which spans more than a count does.
    counter = min(counters, key=lambda column: max(column) - min(column))
    steps = [after - before for before, after in itertools.pairwise(counter)]
    least = min(steps)
    return [
        f"has a gap in its numbers between {files[index].name} and {files[index + 1].name}, "
        "which are taken as neighbours. If a section is lost, put a copy or a blank in its place"
        for index, step in enumerate(steps)
        if step != least
    ][:1]


def _pattern(file: Path) -> str:
    return _NUMBER.sub("*", file.stem) + file.suffix
