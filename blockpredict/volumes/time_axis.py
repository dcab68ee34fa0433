"""When a volume's time points were taken, by its metadata."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from blockpredict.geometry.units import KNOWN_UNITS, canonical_unit, exact
from blockpredict.geometry.volume_info import TimeAxis
from blockpredict.volumes.metadata import ParsedMetadata, numbers
from blockpredict.volumes.stored import StoredArray

# Symbol: the name that OME-Zarr uses.
TIME_UNITS = {
    "ps": "picosecond",
    "ns": "nanosecond",
    "us": "microsecond",
    "ms": "millisecond",
    "s": "second",
    "min": "minute",
    "h": "hour",
    "d": "day",
}
_SPELLINGS = {
    **{name + plural: symbol for symbol, name in TIME_UNITS.items() for plural in ("", "s")},
    **{"sec": "s", "msec": "ms", "usec": "us", "\N{GREEK SMALL LETTER MU}s": "us", "hr": "h"},
}
_JITTER = 0.05  # of a step: a microscope's time stamps are never quite even


def resolve_time(
    stored: StoredArray, roles: Sequence[str], metadata: Sequence[ParsedMetadata], count: int
) -> TimeAxis | None:
    """Return the time axis of a volume with `count` time points, if its metadata has one."""
    if "t" not in roles:
        return None
    attributes = stored.attributes
    for given, unit in (
        attributes.get("time_in_header", (None, None)),
        (attributes.get("times"), attributes.get("time_units")),
    ):
        try:
            times = numbers(given if isinstance(given, list) else [given]) or ()
        except ValueError:
            continue
        if len(times) == count > 1:
            return from_times(times, _symbol(unit), _JITTER * ("times" not in attributes))
        if not isinstance(given, list) and times[0] > 0:
            return TimeAxis(step=times[0], units=_symbol(unit))

    def entries(name: str) -> Iterator[tuple[Any, Any]]:
        for parsed in metadata:
            if not parsed.zyx and (value := _entry(getattr(parsed, name), roles)) is not None:
                yield value, _entry(parsed.units, roles)

    for step, unit in entries("voxel_size"):
        # With `axes`, the config may have renamed an axis of space.
        if step > 0 and canonical_unit(unit) not in KNOWN_UNITS:
            start = next((value for value, _ in entries("offset")), 0.0)
            return TimeAxis(start=start, step=step, units=_symbol(unit))
    return None


def of_points(axis: TimeAxis | None, points: Sequence[int]) -> TimeAxis:
    """Return the time axis of these time points of a volume."""
    axis = axis or TimeAxis()
    if axis.times:
        return from_times([axis.times[point] for point in points], axis.units)
    times = [float(exact(axis.start) + point * exact(axis.step)) for point in points]
    if len(times) == 1:
        return axis.model_copy(update={"start": times[0]})
    return from_times(times, axis.units)


def from_times(times: Sequence[float], units: str | None, jitter: float = 0) -> TimeAxis:
    """Return an axis with a step if the times rise evenly, to within `jitter` steps."""
    step = float(f"{(times[-1] - times[0]) / max(len(times) - 1, 1):.12g}")
    even = times[0] + step * np.arange(len(times))
    if step > 0 and np.abs(even - times).max() <= step * max(jitter, 1e-6):
        return TimeAxis(start=times[0], step=step, units=units)
    return TimeAxis(times=tuple(times), units=units)


def _entry(values: Any, roles: Sequence[str]) -> Any:
    """Pick time's entry from a list of all axes, or of all but channels."""
    for listed in (list(roles), [role for role in roles if role != "c"]):
        if isinstance(values, list | tuple) and len(values) == len(listed):
            return values[listed.index("t")]
    return None


def _symbol(unit: Any) -> str | None:
    name = str(unit or "").strip()
    return _SPELLINGS.get(name.casefold(), name) or None
