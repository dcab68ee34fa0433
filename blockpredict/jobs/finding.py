"""The values of `for_each` names that are `found`: those for which an input exists."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from blockpredict.config import is_url
from blockpredict.config.templates import PLACEHOLDER, as_text
from blockpredict.errors import ConfigError, describe
from blockpredict.storage.locations import is_pattern, split_at_file
from blockpredict.tables import file_format

_METADATA_FILES = {"zarr.json", "attributes.json"}


def find_values(template: str, folder: Path, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `given` with values for the template's other names, for each path that exists."""
    path = template.removeprefix("file://")
    if is_url(path):
        raise ConfigError(
            f"for_each can't find values in {template}, since it is remote. List the values."
        )
    parts = Path(os.path.expanduser(path)).parts  # noqa: PTH111 (Path's raises on ~unknown)
    yield from _search(folder, parts, dict(given))


def _search(base: Path, parts: Sequence[str], values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if not parts:
        yield values
        return
    part, rest = parts[0], parts[1:]
    if all(match[1] in values for match in PLACEHOLDER.finditer(part)):
        path = base / PLACEHOLDER.sub(lambda match: as_text(match, values), part)
        if _exists(path):
            yield from _search(path, rest, values)
        return
    from natsort import natsorted

    pattern, seen = _pattern(part, values), set()
    for name in natsorted(_members(base)):
        match = None if name.startswith(".") else pattern.fullmatch(name)
        if match and match.groups() not in seen:  # with `*`, many sections give the same values
            seen.add(match.groups())
            yield from _search(base / name, rest, values | match.groupdict())


def _pattern(part: str, values: Mapping[str, Any]) -> re.Pattern[str]:
    """Turn one part of a path into a pattern with a group for each name that has no value yet."""

    def literal(text: str) -> str:
        return re.escape(text).replace(r"\*", ".*").replace(r"\?", ".")

    pieces, position, named = [], 0, set[str]()
    for match in PLACEHOLDER.finditer(part):
        name = match[1]
        pieces.append(literal(part[position : match.start()]))
        if name in values:
            pieces.append(re.escape(as_text(match, values)))
        else:
            pieces.append(f"(?P={name})" if name in named else f"(?P<{name}>.+)")
        position, named = match.end(), named | {name}
    return re.compile("".join(pieces) + literal(part[position:]), re.DOTALL)


def _exists(path: Path) -> bool:
    if os.path.lexists(path):  # a broken link is a job that fails, and not one that is left out
        return True
    if is_pattern(path):
        return any(path.parent.glob(path.name))
    return not path.parent.is_dir() and path.name in _members(path.parent)


def _members(path: Path) -> list[str]:
    """Return the names in a folder, or in a group of an HDF5 file."""
    try:
        if path.is_dir():
            return [entry.name for entry in os.scandir(path) if entry.name not in _METADATA_FILES]
        file, inner = split_at_file(str(path))
        if file is None or file_format(file) != "hdf5":
            return []
        import h5py

        with h5py.File(file, "r", locking=False) as opened:
            group = opened.get(inner or "/")
            return list(group) if isinstance(group, h5py.Group) else []
    except OSError as error:
        raise ConfigError(
            f"for_each can't look into {path}: {describe(error)}\n"
            "Fix it or move it away, or list the values."
        ) from error
