"""Parsing and formatting durations, sizes and lists of numbers."""

import math
import re
from collections.abc import Iterable

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}
_NUMBER = r"\d+(?:\.\d+)?"
# For editors, in JSON Schema's terms.
DURATION_FORM = {
    "pattern": rf"^((\d+-)?\d+:\d\d:\d\d|({_NUMBER} *([dhmsDHMS]|min) *)+)$",
    "patternErrorMessage": "Give a duration with its unit, such as 90m or 4:00:00.",
}
SIZE_FORM = {
    "pattern": rf"^{_NUMBER} *[kmgtKMGT](i?[bB])?$",
    "patternErrorMessage": "Give a size with its unit, such as 32GB.",
}


def parse_duration(text: str) -> float:
    """Parse `90m`, `1h30m`, `4:00:00` or `1-00:00:00` into seconds."""
    compact = text.replace(" ", "").lower()
    part = rf"({_NUMBER})(d|h|min|m|s)"
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", compact):
        units = (86400, 3600, 60, 1)
        seconds = sum(float(n or 0) * u for n, u in zip(clock.groups(), units, strict=True))
    elif re.fullmatch(f"(?:{part})+", compact):
        seconds = sum(float(n) * _SECONDS[unit] for n, unit in re.findall(part, compact))
    elif re.fullmatch(r"\d+:\d+", compact):
        raise ValueError("means minutes to SLURM and hours to LSF; write 4h, 4m or 4:00:00")
    else:
        raise ValueError("must be a duration with its unit: 45s, 90m, 4h, 4:00:00 or 1-00:00:00")
    if not 0 < seconds <= 3650 * 86400:
        raise ValueError("must be longer than 0 s, and at most ten years")
    return seconds


def parse_memory(text: str) -> int:
    """Parse a size into MiB, rounded up."""
    return math.ceil(parse_bytes(text) / 2**20)


def parse_bytes(text: str) -> int:
    """Parse a size such as `100kB` or `32GB` into bytes. As on clusters, a GB is 1024 MB."""
    size = re.fullmatch(rf"({_NUMBER}) *([kmgt])(?:i?b)?", text.strip().lower())
    if not size or float(size[1]) == 0:
        raise ValueError("must be a size with its unit, such as 32GB or 500MB")
    return math.ceil(float(size[1]) * (1024 << 10 * "kmgt".index(size[2])))


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.1f} s"


def format_amount(amount: float, unit: str) -> str:
    """Format an amount with an SI prefix: `5.24 MB` or `1.3 Mvoxel/s`."""
    for prefix in ("", "k", "M", "G", "T"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:,.1f} P{unit}"


def format_list(values: Iterable[float]) -> str:
    """Format numbers as a config would have them: `[50, 4.6, 4.6]`."""
    return "[" + ", ".join(f"{value:.12g}" for value in values) + "]"
