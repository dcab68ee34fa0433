"""What a task is asked for in a preview, and the panels with which it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

Sections = list[NDArray[Any]]  # xy, and xz if there is depth
Remarks = list[tuple[str, str]]
Window = tuple[float, float]


@dataclass(frozen=True)
class Cuts:
    """The sections that a preview shows, in output voxels of the first time point."""

    box: Roi  # around them
    rois: Sequence[Roi]  # one that is flat in z, and one that is flat in y if there is depth
    inside: Sections  # the mask
    raw: Callable[[], Sections | None]  # reads the raw data behind an input that is an output


@dataclass(frozen=True)
class Panel:
    """One channel of a preview. `window` has the values at the two ends of its colour scale."""

    title: str
    caption: str
    alarm: str | None
    sections: Sections
    window: Window
    # "clipped" marks what is outside the window, and "suspect" is in the warning colour throughout.
    look: Literal["grey", "signed", "clipped", "suspect", "classes", "objects", "points"]
    inside: Sections | None = None
    under: Sections | None = None  # the greys, from 0 to 1, that objects are drawn over


@dataclass(frozen=True)
class TaskPreview:
    """The panels of a task's results."""

    panels: Sequence[Panel] = ()
    remarks: Sequence[tuple[str, str]] = ()  # "Warning" or "Note", and its text
    needs_usual_range: bool = False  # True: an input far from [-1, 1] is likely a mistake


def as_sections(boxes: Sequence[NDArray[Any]]) -> Sections:
    """Turn the values of each of `Cuts.rois` into a section."""
    return [box.squeeze(axis) for axis, box in zip((-3, -2), boxes, strict=False)]


def as_greys(sections: Sections) -> Sections:
    """Stretch each channel of some sections over 0 to 1, and return the brightest."""
    finite = [np.nan_to_num(each.astype(np.float32), posinf=0, neginf=0) for each in sections]
    pooled = np.concatenate([each.reshape(len(each), -1) for each in finite], 1)
    low, high = np.percentile(pooled, [0.1, 99.9], axis=1)[..., np.newaxis, np.newaxis]
    return [
        ((each - low) / np.where(high > low, high - low, 1)).clip(0, 1).max(0) for each in finite
    ]


def not_drawn(key: str, channels: int, most: int) -> Remarks:
    """Return a note if there are more channels than panels."""
    text = f"Of the {channels} channels of {key}, the first {most} are shown."
    return [("Note", text)] if channels > most else []


def window_of(values: NDArray[Any]) -> Window:
    low, high = float(values.min()), float(values.max())
    return (low, high) if low < high else (low - max(1, abs(low)), high + max(1, abs(high)))


def span(values: NDArray[Any]) -> str:
    """Give the least and the greatest value in words."""
    ends = float(values.min()), float(values.max())
    negligible = 1e-4 * max(map(abs, ends)) if max(map(abs, ends)) <= 1 else 0
    return " to ".join(format_value(end if abs(end) > negligible else 0) for end in ends)


def format_value(value: float) -> str:
    return f"{value:.0f}" if 999 < abs(value) < 1e6 else f"{value + 0.0:.3g}"
