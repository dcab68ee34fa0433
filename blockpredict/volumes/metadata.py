"""An array's metadata as each convention's parser yields it, and parsers of attribute values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from blockpredict import tables
from blockpredict.volumes.stored import StoredArray

Numbers = tuple[float, ...]


@dataclass(frozen=True)
class ParsedMetadata:
    """What one metadata convention says about an array's axes, voxel size, offset and units.

    Lists follow the stored axes, with an entry for each axis or for each spatial one.
    """

    source: str  # as `plan` and messages name it
    axes: Sequence[str] | None = None
    types: Sequence[str | None] | None = None  # space, time, or anything else for channels
    voxel_size: Numbers | None = None
    offset: Numbers | None = None
    units: Sequence[str | None] | str | None = None
    zyx: bool = False  # sizes, offsets and units are in z, y, x, however the axes are stored
    centred: bool = False  # the offset is of the first voxel's centre, not its corner
    direction: Sequence[Numbers] | None = None  # as in `VolumeInfo`; listed like the sizes
    disputed_offset: bool = False  # programs disagree on what it means
    # An implied value is the convention's default. A value that another one states overrides it.
    implied_size: bool = False
    implied_offset: bool = False
    channels_first: bool = False  # axes that the lists leave out are leading channels
    warning: str | None = None  # why a part of the voxel size is a guess
    unclear_size: str | None = None  # why the voxel size can be read in two ways
    fault: str | None = None  # why the position can't be trusted


def parse_metadata(stored: StoredArray) -> list[ParsedMetadata]:
    """Parse an array's metadata with every convention.

    Malformed metadata is returned with a `fault`, so that the config can override it.
    """
    found: list[ParsedMetadata] = []
    for name, parser in tables.CONVENTIONS.items():
        try:
            found.extend(tables.load(parser)(stored))
        except KeyError as error:
            found.append(ParsedMetadata(name, fault=f"{error} is missing"))
        except (ValueError, TypeError, AttributeError, IndexError, SyntaxError) as error:
            found.append(ParsedMetadata(name, fault=str(error)))
    return found


def numbers(value: Any) -> Numbers | None:
    """Parse a list of finite numbers. None stays None; anything else raises ValueError."""
    if value is None:
        return None
    try:
        parsed = tuple(map(float, value)) if isinstance(value, list | tuple) else ()
    except (TypeError, ValueError):
        parsed = ()
    if not parsed or not all(map(math.isfinite, parsed)):
        raise ValueError(f"{value!r} is not a list of numbers, one for each axis")
    return parsed


def names(value: Any) -> tuple[str, ...] | None:
    """Parse axis names from `"zyx"`, `["z", "y", "x"]` or `[{"name": "z"}, ...]`."""
    if not isinstance(value, str | list | tuple) or not value:
        return None
    return tuple(str((v.get("name") if isinstance(v, dict) else v) or "") for v in value)


def unit_names(value: Any) -> tuple[str | None, ...] | str | None:
    if isinstance(value, list | tuple):
        return tuple(None if unit is None else str(unit) for unit in value) or None
    return None if value is None else str(value)


def reverse(parsed: ParsedMetadata) -> ParsedMetadata:
    """Reverse the lists of metadata that lists x first."""
    lists = {
        name: tuple(reversed(values))
        for name in ("axes", "types", "voxel_size", "offset", "units")
        if isinstance(values := getattr(parsed, name), list | tuple)
    }
    return ParsedMetadata(**{**vars(parsed), **lists})


def lists_x_first(axes: Sequence[str] | None) -> bool:
    return [name.lower() for name in axes or () if name.lower() in ("x", "y")] == ["x", "y"]
