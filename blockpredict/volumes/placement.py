"""Resolving a volume's voxel size, offset, unit and direction from the config and the metadata."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from blockpredict.config import VolumeConfig
from blockpredict.config.quantities import format_list
from blockpredict.errors import VolumeError
from blockpredict.geometry.grid import Anchor
from blockpredict.geometry.units import KNOWN_UNITS, canonical_unit, convert, exact
from blockpredict.volumes.axes import Axes
from blockpredict.volumes.metadata import Numbers, ParsedMetadata

T = TypeVar("T")

_SIZE_TOLERANCE = 1e-6  # relative: one convention may have been through float32
_OFFSET_TOLERANCE = 1e-3  # in voxels


@dataclass(frozen=True)
class Placement:
    """A volume's voxel size, offset, unit and direction, and where each came from.

    Values are in z, y, x, or in y, x for a 2D image. The offset is the first voxel's corner.
    """

    voxel_size: Numbers
    offset: Numbers
    units: str | None
    direction: Sequence[Numbers] | None
    anchor: Anchor
    size_doubt: str | None
    origins: dict[str, str]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _SpatialMetadata:
    """Parsed metadata's numbers in z, y, x and in a single unit."""

    parsed: ParsedMetadata
    voxel_size: Numbers | None
    offset: Numbers | None
    unit: str | None

    def to(self, unit: str | None) -> "_SpatialMetadata":
        size, offset = (
            values and tuple(convert(value, self.unit, unit) for value in values)
            for values in (self.voxel_size, self.offset)
        )
        return replace(self, voxel_size=size, offset=offset)


class _UnknownSizeError(ValueError):
    """Parsed metadata's voxel size can't be used, but the rest of it can."""


def resolve_placement(
    axes: Axes, metadata: Sequence[ParsedMetadata], config: VolumeConfig, key: str
) -> Placement:
    """Combine the config with the metadata. The config wins; conflicting metadata is refused."""
    _check_overrides(axes, config, key)
    warnings: list[str] = []
    if config.axes:
        metadata = _following_their_axes(metadata, axes)
    spatial_metadata = _spatial_metadata(axes, metadata, config, key, warnings)
    stated = next((c for c in spatial_metadata if c.unit), None)
    units = stated.unit if stated else None
    origins = {"units": stated.parsed.source if stated else "default"}

    spatial_metadata = _assume_nanometres(spatial_metadata, stated)
    if config.units:
        chosen = canonical_unit(config.units)
        if (config.voxel_size or config.offset) and units in KNOWN_UNITS:
            # The config's numbers are in its unit, so the file's must follow.
            spatial_metadata = [
                replace(c, unit=c.unit or units).to(chosen or units) for c in spatial_metadata
            ]
        else:
            spatial_metadata = [c.to(units) for c in spatial_metadata]
            if units and units != chosen:
                warnings.append(f"is in {units}; {key}.units relabels its numbers, unconverted")
        units, origins["units"] = chosen, f"{key}.units"
    else:
        spatial_metadata = [c.to(units) for c in spatial_metadata]

    if config.voxel_size:
        size, origins["voxel_size"] = config.voxel_size, f"{key}.voxel_size"
    else:
        size, origins["voxel_size"] = _voxel_size(spatial_metadata, len(axes.spatial), key)
    anchor: Anchor = "stated"
    if config.offset:
        offset, origins["offset"] = config.offset, f"{key}.offset"
    else:
        offset, origins["offset"], anchor = _offset(spatial_metadata, size, key)
    direction = next((parsed.direction for parsed in metadata if parsed.direction), None)
    is_resized = not any(c.voxel_size and _same_size(c.voxel_size, size) for c in spatial_metadata)
    if direction and (config.offset or is_resized):
        anchor = "overridden"

    doubts = [parsed.warning for parsed in metadata if parsed.warning and not config.voxel_size]
    warnings += [f"{doubt}. Set {key}.voxel_size to be sure" for doubt in doubts]
    if origins["voxel_size"] == "default":
        warnings.append(f"has no voxel size in its metadata, so 1 is used. Set {key}.voxel_size")
    return Placement(
        size, offset, units, direction, anchor, next(iter(doubts), None), origins, tuple(warnings)
    )


def _following_their_axes(metadata: Sequence[ParsedMetadata], axes: Axes) -> list[ParsedMetadata]:
    """Reorder what is listed by z, y, x, where the config gives those axes each other's names."""
    named = {
        tuple(name.lower().rstrip("^") for name in parsed.axes)
        for parsed in metadata
        if parsed.axes and len(parsed.axes) == len(axes.roles)
    }
    if len(named) != 1:
        return list(metadata)
    renamed = {
        role: name
        for role, name in zip(axes.roles, named.pop(), strict=True)
        if role in axes.spatial and name in ("z", "y", "x")
    }
    # An axis that the file takes for time or channels gets the numbers that are left over.
    spare = iter([name for name in "zyx" if name not in renamed.values()])
    order = ["zyx".index(renamed.get(role) or next(spare)) - 3 for role in "zyx"]

    def reordered(parsed: ParsedMetadata) -> ParsedMetadata:
        lists: dict[str, Any] = {}
        for name in ("voxel_size", "offset", "units", "direction"):
            values = getattr(parsed, name)
            if isinstance(values, list | tuple) and (parsed.zyx or name == "direction"):
                lists[name] = tuple(values[i] for i in order if -i <= len(values))
        return replace(parsed, **lists)

    return list(map(reordered, metadata))


def _check_overrides(axes: Axes, config: VolumeConfig, key: str) -> None:
    for name, values in (("voxel_size", config.voxel_size), ("offset", config.offset)):
        if values and len(values) != len(axes.spatial):
            raise VolumeError(
                f"has the spatial axes {', '.join(axes.spatial)}, but {key}.{name} is "
                f"{format_list(values)}. Give one number for each, or set {key}.axes."
            )
    if canonical_unit(config.units) not in (None, *KNOWN_UNITS):
        raise VolumeError(
            f"is given the unknown unit `{config.units}`. "
            f"Set {key}.units to one of {', '.join(KNOWN_UNITS)} or pixel."
        )


def _spatial_metadata(
    axes: Axes,
    metadata: Sequence[ParsedMetadata],
    config: VolumeConfig,
    key: str,
    warnings: list[str],
) -> list[_SpatialMetadata]:
    spatial_metadata = []
    for parsed in metadata:
        try:
            spatial, partial = _to_spatial_metadata(parsed, axes, bool(config.voxel_size))
        except ValueError as error:
            if config.voxel_size and config.offset:
                continue
            needed = f"both {key}.voxel_size and {key}.offset"
            if isinstance(error, _UnknownSizeError):
                needed = f"{key}.voxel_size"
            raise VolumeError(
                f"has metadata that can't be used ({parsed.source}): {error}. "
                f"Fix it, or set {needed}."
            ) from error
        spatial_metadata.append(spatial)
        if partial and not config.units:
            warnings.append(f"has a unit for only some axes, so none is used. Set {key}.units")
    return spatial_metadata


def _to_spatial_metadata(
    parsed: ParsedMetadata, axes: Axes, size_given: bool
) -> tuple[_SpatialMetadata, bool]:
    """Convert metadata to z, y, x in one unit. Also return whether only some axes had a unit."""
    if parsed.fault:
        raise ValueError(parsed.fault)
    if parsed.unclear_size and not size_given:
        raise _UnknownSizeError(parsed.unclear_size)
    size = parsed.voxel_size and _spatial_entries(parsed.voxel_size, axes, parsed.zyx)
    offset = parsed.offset and _spatial_entries(parsed.offset, axes, parsed.zyx)
    if size and min(size) <= 0:
        fault = f"the voxel size {format_list(size)} is not positive"
        # An offset may have been computed from that size, or be the far end of a mirrored axis.
        if any(offset or ()) or (parsed.centred and min(size) < 0):
            raise ValueError(fault)
        if not size_given:
            raise _UnknownSizeError(fault)
        size = None

    listed = [parsed.units] if isinstance(parsed.units, str | None) else parsed.units
    if len(set(listed)) == 1:
        listed = [listed[0]] * len(axes.spatial)
    else:
        listed = _spatial_entries(listed, axes, parsed.zyx)
    units = [canonical_unit(unit) for unit in listed]
    unit = units[-1] if all(units) else None
    size, offset = (
        values and tuple(convert(v, own, unit) for v, own in zip(values, units, strict=True))
        for values in (size, offset)
    )
    return _SpatialMetadata(parsed, size, offset, unit), any(units) and not all(units)


def _spatial_entries(values: Sequence[T], axes: Axes, zyx: bool) -> tuple[T, ...]:
    """Pick the z, y and x entries of a list of all axes, all but channels, or spatial ones."""
    if zyx and len(axes.spatial) <= len(values) <= 3:
        return tuple(values[-len(axes.spatial) :])
    for covered in ("tczyx", "zyx", "tzyx"):
        roles = [role for role in axes.roles if role in covered]
        if len(roles) == len(values):
            return tuple(values[roles.index(role)] for role in axes.spatial)
    raise ValueError(f"{list(values)} does not fit the axes {', '.join(axes.roles)}")


def _assume_nanometres(
    spatial_metadata: list[_SpatialMetadata], stated: _SpatialMetadata | None
) -> list[_SpatialMetadata]:
    """Take a unitless `resolution` as nanometres, the convention, if another convention agrees."""
    if stated is None or stated.voxel_size is None or stated.unit not in KNOWN_UNITS:
        return spatial_metadata
    in_nm = stated.to("nm").voxel_size or ()
    if any(
        c.unit is None and c.voxel_size and _same_size(c.voxel_size, in_nm)
        for c in spatial_metadata
    ):
        return [replace(c, unit=c.unit or "nm") for c in spatial_metadata]
    return spatial_metadata


def _same_size(first: Numbers, second: Numbers) -> bool:
    pairs = zip(first, second, strict=True)
    return all(math.isclose(a, b, rel_tol=_SIZE_TOLERANCE) for a, b in pairs)


def _voxel_size(
    spatial_metadata: list[_SpatialMetadata], ndim: int, key: str
) -> tuple[Numbers, str]:
    sizes = [(c.voxel_size, c.parsed) for c in spatial_metadata if c.voxel_size]
    sizes = [pair for pair in sizes if not pair[1].implied_size] or sizes[:1]
    if not sizes:
        return (1.0,) * ndim, "default"
    size, first = sizes[0]
    for other, parsed in sizes[1:]:
        if not _same_size(size, other):
            raise _contradiction("voxel_size", size, first, other, parsed, key)
    return size, first.source


def _offset(
    spatial_metadata: list[_SpatialMetadata], size: Numbers, key: str
) -> tuple[Numbers, str, Anchor]:
    corners = [
        (_corner(c.offset, size, c.parsed.centred), c.parsed) for c in spatial_metadata if c.offset
    ]
    corners = [pair for pair in corners if not pair[1].implied_offset] or corners[:1]
    if not corners:
        return (0.0,) * len(size), "default", "assumed"
    corner, first = corners[0]
    for other, parsed in corners[1:]:
        gaps = (abs(a - b) / length for a, b, length in zip(corner, other, size, strict=True))
        if max(gaps) > _OFFSET_TOLERANCE:
            raise _contradiction("offset", corner, first, other, parsed, key)
    source = first.source + (", less half a voxel" if first.centred else "")
    if first.implied_offset:
        return corner, source, "assumed"
    return corner, source, "disputed" if first.disputed_offset else "stated"


def _corner(offset: Numbers, size: Numbers, centred: bool) -> Numbers:
    if not centred:
        return offset
    return tuple(float(exact(o) - exact(s) / 2) for o, s in zip(offset, size, strict=True))


def _contradiction(
    name: str,
    value: Numbers,
    parsed: ParsedMetadata,
    other_value: Numbers,
    other: ParsedMetadata,
    key: str,
) -> VolumeError:
    what = "first voxel's corner" if name == "offset" else "voxel size"
    return VolumeError(
        f"contradicts itself: its {what} (z, y, x) is {format_list(value)} by {parsed.source}, "
        f"but {format_list(other_value)} by {other.source}. Set {key}.{name} to the right one."
    )
