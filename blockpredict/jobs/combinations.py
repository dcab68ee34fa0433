"""The combinations of values that `for_each` stands for."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from blockpredict.config.templates import PLACEHOLDER, fill
from blockpredict.errors import ConfigError
from blockpredict.jobs.finding import find_values

MOST_JOBS = 100_000
FOUND = "found"
STEP = "step"  # the name by which `--only` picks a step
Values = dict[str, Any]


def names_of(for_each: Any) -> list[str]:
    """Check the form of `for_each`, and return its names."""
    rows = for_each if isinstance(for_each, list | tuple) else [for_each]
    if not rows or not all(isinstance(row, Mapping) and row for row in rows):
        raise ConfigError(
            "for_each must map names to lists of values, as in {crop: [a, b]}, or be a list of "
            "mappings, as in [{crop: a, gain: 1}, {crop: b, gain: 2}]."
        )
    names = list(rows[0])
    for name in names:
        if name == STEP or not PLACEHOLDER.fullmatch(f"{{{name}}}") or ":" in str(name):
            raise ConfigError(
                f"for_each has the name `{name}`. Use letters, digits and underscores, starting "
                f"with a letter, and not `{STEP}`."
            )
    for number, row in enumerate(rows):
        if set(row) != set(names):
            raise ConfigError(
                f"for_each.{number} has the names {list(row)}, but for_each.0 has {names}. "
                "Give each the same names."
            )
    return names


def combinations(
    for_each: Any, first_input: str | None, outputs: Sequence[str], folder: Path, steps: int
) -> tuple[list[Values], list[str]]:
    """Return the values of each job, and the paths that were found but are named as outputs.

    `first_input` is the path in which to find values.
    """
    if not isinstance(for_each, Mapping):
        return _at_most(map(dict, for_each), steps), []
    found = [name for name, values in for_each.items() if values == FOUND]
    listed = {n: _as_values(n, values) for n, values in for_each.items() if n not in found}
    check_count(math.prod(map(len, listed.values())) * steps)
    rows = (dict(zip(listed, row, strict=True)) for row in itertools.product(*listed.values()))
    if not found:
        return list(rows), []
    template = first_input or ""
    in_path = {match[1] for match in PLACEHOLDER.finditer(template)}
    if missing := [name for name in found if name not in in_path]:
        raise ConfigError(
            f"for_each.{missing[0]} is `found`, but the path of the first input has no "
            f"{{{missing[0]}}}. Put it there, or list the values."
        )
    complete = _at_most(_with_found(rows, template, folder, in_path), steps)
    if not complete:
        raise ConfigError(
            f"for_each.{found[0]} is `found`, but nothing matches {folder / template}. "
            "Correct the path of the first input."
        )
    kept, left_out = _without_outputs(complete, template, outputs, folder)
    return [{name: values[name] for name in for_each} for values in kept or complete], left_out


def check_count(jobs: int) -> None:
    """Refuse too many jobs."""
    if jobs > MOST_JOBS:
        raise _too_many(f"{jobs:,}")


def with_parents(path: str) -> Iterator[str]:
    """Yield a path, and each folder above it."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def _without_outputs(
    rows: list[Values], first_input: str, outputs: Sequence[str], folder: Path
) -> tuple[list[Values], list[str]]:
    """Leave out values that an output's path explains. Return the rest, and those paths."""

    def placed(template: str, row: Values) -> str:
        path = os.path.expanduser(str(fill(template, row)).removeprefix("file://"))  # noqa: PTH111
        return os.path.normpath(folder / path)

    inputs = [placed(first_input, row) for row in rows]
    written = {
        place
        for row, own in zip(rows, inputs, strict=True)
        for output in outputs
        for place in with_parents(placed(output, row))
        if place != own  # an image may hold its own labels
    }
    kept = [row for row, path in zip(rows, inputs, strict=True) if path not in written]
    return kept, [path for path in inputs if path in written]


def _with_found(
    rows: Iterable[Values], template: str, folder: Path, in_path: set[str]
) -> Iterator[Values]:
    searches: dict[str, list[Values]] = {}  # a folder is listed once for 12 checkpoints
    for row in rows:
        given = {name: value for name, value in row.items() if name in in_path}
        if (key := repr(given)) not in searches:
            searches[key] = _at_most(find_values(template, folder, given), 1)
        yield from (row | values for values in searches[key])


def _as_values(name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, list | tuple) and values:
        return values
    raise ConfigError(
        f"for_each.{name} is {values!r:.60}. Give a list of values, such as [1, 2], or `{FOUND}`."
    )


def _at_most(rows: Iterable[Values], steps: int) -> list[Values]:
    taken = list(itertools.islice(rows, MOST_JOBS // steps + 1))
    if len(taken) * steps > MOST_JOBS:
        raise _too_many(f"over {MOST_JOBS:,}")
    return taken


def _too_many(count: str) -> ConfigError:
    return ConfigError(
        f"The config makes {count} jobs; the limit is {MOST_JOBS:,}. Split it into several configs."
    )
