"""An output's `range` as a line of text, for headers that have no field for it."""

import re
from typing import Any

import numpy as np

_NUMBER = rb"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)"
_TEXT = re.compile(rb"blockpredict: 0-(255|65535) is %s to %s" % (_NUMBER, _NUMBER))


def range_text(dtype: str, ends: tuple[float, float]) -> bytes:
    """Return at most 77 bytes."""
    return f"blockpredict: 0-{np.iinfo(dtype).max} is {ends[0]!r} to {ends[1]!r}".encode()


def range_attributes(text: bytes, dtype: np.dtype[Any]) -> dict[str, Any]:
    """Return what `Volume.value_range` reads. The file's type may be wider than the output's."""
    if not (dtype.kind == "u" and (found := _TEXT.fullmatch(text))):
        return {}
    top, low, high = map(float, found.groups())
    if (widened := np.iinfo(dtype).max / top) != 1:
        high = low + (high - low) * widened
    return {"blockpredict": {"range": (low, high)}}
