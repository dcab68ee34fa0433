"""Working out which stored axis is time, channel, z, y and x."""

from collections.abc import Sequence
from dataclasses import dataclass

from blockpredict.config import VolumeConfig
from blockpredict.errors import VolumeError
from blockpredict.volumes.metadata import ParsedMetadata

_ROLES = {
    **{name: name for name in "tczyx"},
    **dict.fromkeys(("channel", "channels", "ch"), "c"),
    **dict.fromkeys(("time", "timepoint"), "t"),
}
_SPACE, _UNKNOWN = "space", "?"
_MOST_SAMPLES = 4  # RGBA


@dataclass(frozen=True)
class Axes:
    """The role (t, c, z, y or x) of each stored axis. Only axes of length 1 repeat a role."""

    roles: tuple[str, ...]
    origin: str

    @property
    def spatial(self) -> str:
        return "zyx" if "z" in self.roles else "yx"


def resolve_axes(
    shape: tuple[int, ...], metadata: Sequence[ParsedMetadata], config: VolumeConfig, key: str
) -> Axes:
    """Find the role of each axis from the config, else the metadata, else the shape."""
    if config.axes:
        roles = tuple(_role(name, None) for name in config.axes)
        if not _roles_fit(roles, shape):
            raise VolumeError(
                f"has shape {list(shape)}, which {key}.axes {_listed(config.axes)} does not fit. "
                f"Name each of its {len(shape)} axes once: y, x, and any of t, c and z."
            )
        return Axes(roles, f"{key}.axes")

    fix = f"Set {key}.axes, in the order of that shape, such as {_listed(_example(shape))}."
    named = [(parsed, found) for parsed in metadata if (found := _roles_in(parsed, shape))]
    # Prefer metadata that names the axes to metadata that only marks them as spatial.
    named = [pair for pair in named if "x" in map(str.lower, pair[0].axes or ())] or named
    if not named:
        return _infer_from_shape(shape, metadata, fix)
    first, roles = named[0]
    for other, other_roles in named[1:]:
        if other_roles != roles:
            raise VolumeError(
                f"has shape {list(shape)}, and axes {_listed(roles)} by {first.source} but "
                f"{_listed(other_roles)} by {other.source}. {fix}"
            )
    if not _roles_fit(roles, shape):
        raise VolumeError(
            f"has shape {list(shape)} and axes {_listed(first.axes or ())} (by {first.source}), "
            f"which can't be told apart as time, channel, z, y and x. {fix}"
        )
    return Axes(roles, first.source)


def is_as_guessed(
    axes: Axes, shape: tuple[int, ...], metadata: Sequence[ParsedMetadata], config: VolumeConfig
) -> bool:
    """Return whether the voxels are in the order that they would have without `config.axes`."""
    try:
        guess = resolve_axes(shape, metadata, config.model_copy(update={"axes": None}), "").roles
    except VolumeError:
        guess = tuple("zyx") if len(shape) == 3 else ()
    rows = zip(guess, axes.roles, shape, strict=False)
    renamed = [given for guessed, given, length in rows if guessed != given and length > 1]
    # Taking time or channels as the only z changes the shape, which a resume compares anyway.
    return bool(guess) and (not renamed or (renamed == ["z"] and "z" not in guess))


def _role(name: str, kind: str | None) -> str:
    role = "c" if name.endswith("^") else _ROLES.get(name.lower(), _UNKNOWN)
    if role != _UNKNOWN or not kind:
        return role
    return {"space": _SPACE, "time": "t"}.get(kind, "c")


def _roles_in(parsed: ParsedMetadata, shape: tuple[int, ...]) -> tuple[str, ...] | None:
    """Return the roles that the metadata's axis names imply, or None for names like `dim_0`."""
    names = parsed.axes or ()
    types = (
        parsed.types if parsed.types and len(parsed.types) == len(names) else [None] * len(names)
    )
    roles = [_role(name, kind) for name, kind in zip(names, types, strict=True)]
    if set(roles) <= {_UNKNOWN}:
        return None
    if parsed.channels_first and "c" not in roles:
        roles = ["c"] * (len(shape) - len(roles)) + roles
    if len(roles) != len(shape):
        return tuple(roles)

    if not {"y", "x"} & set(roles) and _SPACE not in roles:
        roles = [_SPACE if role == _UNKNOWN else role for role in roles]
    spatial = [i for i, role in enumerate(roles) if role in (_SPACE, "z", "y", "x")]
    if len(spatial) <= 3:
        for axis, role in zip(reversed(spatial), "xyz", strict=False):
            if roles[axis] == _SPACE:
                roles[axis] = role
    # Once z, y and x are known, any other axis can only be channels.
    return tuple(
        "c" if role == _UNKNOWN and ("z" in roles or length == 1) else role
        for role, length in zip(roles, shape, strict=True)
    )


def _roles_fit(roles: tuple[str, ...], shape: tuple[int, ...]) -> bool:
    if len(roles) != len(shape) or not set(roles) <= set("tczyx"):
        return False
    long = [role for role, length in zip(roles, shape, strict=True) if length > 1]
    return (
        roles.count("y") == roles.count("x") == 1
        and roles.count("z") <= 1
        and len(long) == len(set(long))
    )


def _infer_from_shape(shape: tuple[int, ...], metadata: Sequence[ParsedMetadata], fix: str) -> Axes:
    """Infer the roles of unnamed axes from the shape. Refuse an ambiguous shape."""
    sized = next((c for c in metadata if c.channels_first and (c.voxel_size or c.offset)), None)
    listed = len(sized.voxel_size or sized.offset or ()) if sized else 0
    spatial = listed if listed in (2, 3) and listed <= len(shape) else min(len(shape), 3)
    roles = ("c",) * (len(shape) - spatial) + tuple("zyx"[-spatial:])
    leading = shape[:-spatial]
    samples_last = len(shape) > 2 and shape[-1] <= _MOST_SAMPLES < min(shape[-3:-1])

    channels_known = listed == spatial or all(length == 1 for length in leading)
    if samples_last and listed != len(shape):
        raise VolumeError(
            f"has shape {list(shape)} and no names for its axes; the last may be colours. {fix}"
        ).offering("input.axes", [_example(shape)])
    if not _roles_fit(roles, shape) or (leading and not channels_known):
        error = VolumeError(f"has shape {list(shape)} and no names for its axes. {fix}")
        raise error.offering("input.axes", [_example(shape)])
    origin = f"the length of {sized.source}" if sized and leading else "default"
    return Axes(roles, origin)


def _example(shape: tuple[int, ...]) -> list[str]:
    has_colours = len(shape) > 2 and shape[-1] <= _MOST_SAMPLES
    return list("tzyxc" if has_colours else "tczyx")[-len(shape) :]


def _listed(names: Sequence[str]) -> str:
    return "[" + ", ".join(name or "?" for name in names) + "]"
