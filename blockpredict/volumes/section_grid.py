"""Placing the files of a folder along time, channel and z, by the numbers in their names."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from blockpredict.errors import UnclearError, VolumeError
from blockpredict.volumes.section_names import Field, numbers_in, varying_fields

_JITTER = Decimal("0.1")  # of a step: positions are measured, and rounded in names
_MOST_PLACES_PER_FILE = 100
_AS_NAMED = "to `ignore` to stack the files in the order of their numbers"


@dataclass(frozen=True)
class SectionGrid:
    """A folder's files on its axes. `files` holds a `Path`, or None for a section of zeros."""

    axes: tuple[str, ...]
    files: np.ndarray


def arranged(files: Sequence[Path], gaps: str | None) -> SectionGrid:
    """Place files, which are in natural order. `gaps` is the config's key."""
    fields = varying_fields(files)
    by_axis = _fields_by_axis(files, fields)
    if by_axis is None:
        _check_can_stack(files, gaps)
    if not by_axis:
        order = sorted(range(len(files)), key=lambda i: [field.values[i] for field in fields])
        return SectionGrid(("z",), np.array([files[i] for i in order], object))

    places = [_places(axis, field, files, gaps) for axis, field in by_axis.items()]
    grid = np.full([max(each) + 1 for each in places], None, object)
    for file, *place in zip(files, *places, strict=True):
        grid[tuple(place)] = file
    _fill(grid, tuple(by_axis), gaps)
    return SectionGrid(tuple(by_axis), grid)


def _fields_by_axis(files: Sequence[Path], fields: list[Field]) -> dict[str, Field] | None:
    """Return the fields that give each file a place of its own, or None if there are none."""
    count = len(files)
    if not fields:
        are_alike = not any(map(numbers_in, files)) or count == 1
        return {} if are_alike else None

    def tell_apart(chosen: Sequence[Field]) -> bool:
        return len(set(zip(*(field.values for field in chosen), strict=True))) == count

    # A t or c that no two files share, beside another number, is a time stamp or a count.
    named = {
        axis: field
        for axis in "tc"
        for field in fields
        if field.axis == axis and (len(fields) == 1 or not tell_apart([field]))
    }
    others = [field for field in fields if field not in named.values()]
    if named and tell_apart(list(named.values())):
        return named
    fitting = [field for field in others if tell_apart([*named.values(), field])]
    if not fitting:
        return None
    # A name may hold a time of day as well, which spans more than a count does.
    depth = min(
        fitting, key=lambda f: (f.axis != "z", len(set(f.values)), max(f.values) - min(f.values))
    )
    if depth.axis == "t" and "t" not in named:
        return {"t": depth, **named}
    if len(fields) > 1 and depth.axis != "z" and not named and _steps(depth.values) is None:
        return None  # such as a date and a time, which give the order only together
    by_axis = {**named, "z": depth}
    if math.prod(len(set(field.values)) for field in by_axis.values()) >= 2 * count:
        return {"z": depth} if depth.axis == "z" and "c" not in named else None
    return by_axis


def _check_can_stack(files: Sequence[Path], gaps: str | None) -> None:
    for one, other in itertools.pairwise(files):
        shared = list(zip(numbers_in(one), numbers_in(other), strict=False))
        if shared and all(a == b for a, b in shared):
            raise VolumeError(
                f"has a doubled section: {one.name} and {other.name} repeat one number. Move one "
                "away, or if they are channels, give a pattern for each in a list as the path."
            )
    if gaps != "ignore":
        raise UnclearError(
            f"has names whose numbers repeat, or give no clear order ({files[0].name}, "
            f"{files[1].name}, ..., {files[-1].name}). If they are channels, time points or tiles, "
            "choose one with a pattern in the path",
            "gaps",
            _AS_NAMED,
        )


def _steps(values: Sequence[Decimal]) -> list[int] | None:
    """Return how many steps lie between each value and the next, or None if they are uneven."""
    ordered = sorted(set(values))
    distances = [after - before for before, after in itertools.pairwise(ordered)]
    least = min(distances)
    step = statistics.median(d for d in distances if d < least * Decimal("1.5"))
    if any(abs(d - round(d / step) * step) > step * _JITTER for d in distances):
        # So many are lost that no two neighbours are left.
        if any(d % 1 for d in distances) or ordered[-1] - ordered[0] > 3 * len(ordered):
            return None
        step = Decimal(math.gcd(*map(int, distances)))
    steps = [round(distance / step) for distance in distances]
    return steps if sum(steps) < _MOST_PLACES_PER_FILE * len(ordered) else None


def _places(axis: str, field: Field, files: Sequence[Path], gaps: str | None) -> list[int]:
    """Return each file's index along an axis. Channels have any numbers, such as wavelengths."""
    ordered = sorted(set(field.values))
    steps: list[int] | None = [1] * (len(ordered) - 1)

    def name(index: int) -> str:
        return files[field.values.index(ordered[index])].name

    if axis != "c" and gaps != "ignore":
        steps = _steps(ordered)
    if steps is None:
        raise UnclearError(
            f"has a series of numbers in uneven steps, from {name(0)} to {name(-1)}, so it is "
            "unclear where sections are missing. Number the files in even steps",
            "gaps",
            _AS_NAMED,
        )
    if not gaps and max(steps) > 1:
        first = next(index for index, step in enumerate(steps) if step > 1)
        raise _gap_error(sum(steps) - len(steps), f"between {name(first)} and {name(first + 1)}")
    is_count = any(after - before == 1 for before, after in itertools.pairwise(ordered))
    if field.may_be_negative and not is_count and gaps != "ignore":
        raise UnclearError(
            f"has names such as {name(0)}, whose hyphen may be a minus sign, so their order is "
            "unclear. If it is one, put _ before it",
            "gaps",
            "to `ignore` to take it as a hyphen",
        )
    index = dict(zip(ordered, itertools.accumulate(steps, initial=0), strict=True))
    return [index[value] for value in field.values]


def _fill(grid: np.ndarray, axes: tuple[str, ...], gaps: str | None) -> None:
    """Deal with the places that have no file."""
    missing = [place for place, file in np.ndenumerate(grid) if file is None]
    if not missing or gaps == "zeros":
        return
    where = "at " + ", ".join(f"{a} {i}" for a, i in zip(axes, missing[0], strict=True))
    if gaps != "repeat":
        raise _gap_error(len(missing), f"{where}, counting from 0", can_close=False)
    along = [axes.index(axis) for axis in "zt" if axis in axes]
    for place in missing:
        # A lost time point repeats the one before. A lost first section takes the one after.
        for axis in along:
            line = grid[(*place[:axis], slice(None), *place[axis + 1 :])]
            nearest = itertools.chain(line[place[axis] :: -1], line[place[axis] :])
            found: Path | None = next((file for file in nearest if file), None)
            grid[place] = grid[place] or found
        if grid[place] is None:
            raise UnclearError(
                f"has a gap {where}, with no section to repeat. Restore it", "gaps", "to `zeros`"
            )


def _gap_error(count: int, where: str, can_close: bool = True) -> UnclearError:
    return UnclearError(
        f"has a gap in its numbers {where}; {count} missing in all. Restore what is lost",
        "gaps",
        "to `zeros`, or to `repeat` (the section before)"
        + ", or to `ignore` (neighbours close up)" * can_close,
    )
