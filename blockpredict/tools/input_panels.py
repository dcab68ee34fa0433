"""The panels of a preview's inputs, with warnings about suspicious values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.plans import InputPlan
from blockpredict.tasks.panels import Panel, Remarks, Sections, not_drawn, span, window_of

_MOST_INPUT_CHANNELS = 4
# Fixed, so that an input which is fed too dark is also drawn too dark.
_USUAL_WINDOWS = ((0.0, 1.0), (-1.0, 1.0), (-3.0, 3.0))
_LARGEST_USUAL_INPUT = 10
_LEAST_USUAL_CONTRAST = 0.08


def input_panels(
    key: str, source: InputPlan, raw: Sections, needs_usual_range: bool
) -> tuple[list[Panel], Remarks]:
    """Make the panels and remarks for an input, with its values as the model is fed them."""
    panels, remarks = list[Panel](), not_drawn(key, len(raw[0]), _MOST_INPUT_CHANNELS)
    normalization = source.normalization
    for channel, (scale, shift) in enumerate(
        zip(normalization.scale, normalization.shift, strict=True)
    ):
        title = key if len(raw[0]) == 1 else f"{key}, channel {channel}"
        own = [section[channel].astype(float) for section in raw]
        ends = normalization.clip or (-np.inf, np.inf)
        fed = [section.clip(*ends) * scale + shift for section in own]
        values = np.nan_to_num(_pooled(fed), posinf=0, neginf=0)
        low, high = np.percentile(values, [0.5, 99.5]).tolist()
        fitting = (w for w in _USUAL_WINDOWS if w[0] - w[1] / 4 <= low and high <= w[1] * 1.25)
        usual = next(fitting, None) if needs_usual_range else None
        alarm = _input_alarm(values, low, high) if needs_usual_range else None
        if alarm and len(panels) < _MOST_INPUT_CHANNELS:
            fix = f"Set {key}.normalize as in training; it is now {normalization.description}."
            if np.ptp(values) == 0:
                fix = "Look elsewhere with --at."
            remarks.append(("Warning", f"{title} is fed as {span(values)}: {alarm}. {fix}"))
        stored = span(_pooled(own))
        caption = f"raw {stored}" + f", fed as {span(values)}" * (span(values) != stored)
        window = usual or window_of(values)
        panels.append(
            Panel(title, caption, alarm, fed, window, "suspect" if alarm and not usual else "grey")
        )
    return panels[:_MOST_INPUT_CHANNELS], remarks


def _input_alarm(values: NDArray[Any], low: float, high: float) -> str | None:
    if np.ptp(values) == 0:
        return "blank here"
    if max(-low, high) > _LARGEST_USUAL_INPUT:
        return "far outside [-1, 1]"
    return "almost no contrast" if np.ptp(values) < _LEAST_USUAL_CONTRAST else None


def _pooled(sections: Sections) -> NDArray[Any]:
    return np.concatenate([section.ravel() for section in sections])
