"""The panels of a preview: one for each channel, with warnings about suspicious values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from blockpredict.config.quantities import format_list
from blockpredict.plans import InputPlan, OutputPlan

Sections = list[NDArray[Any]]  # xy, and xz if there is depth
Remarks = list[tuple[str, str]]
Window = tuple[float, float]

_MOST_INPUT_CHANNELS, _MOST_OUTPUT_CHANNELS = 4, 16
# Fixed, so that an input which is fed too dark is also drawn too dark.
_USUAL_WINDOWS = ((0.0, 1.0), (-1.0, 1.0), (-3.0, 3.0))
_LARGEST_USUAL_INPUT = 10
_LEAST_USUAL_CONTRAST = 0.08
_SIGMOID_OF_0_AND_1 = (0.5, 0.7311)


@dataclass(frozen=True)
class Panel:
    """One channel of a preview. `window` has the values at the two ends of its colour scale."""

    title: str
    facts: str
    alarm: str | None
    sections: Sections
    window: Window
    # "clipped" marks what is outside the window, and "suspect" is in the warning colour throughout.
    look: Literal["grey", "signed", "clipped", "suspect", "classes", "objects"]
    inside: Sections | None = None
    under: Sections | None = None  # the greys, from 0 to 1, that objects are drawn over


def input_panels(
    key: str, source: InputPlan, raw: Sections, model_normalizes: bool
) -> tuple[list[Panel], Remarks]:
    """Make the panels and remarks for an input, with its values as the model is fed them."""
    panels, remarks = list[Panel](), _not_drawn(key, len(raw[0]), _MOST_INPUT_CHANNELS)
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
        usual = None if model_normalizes else next(fitting, None)
        alarm = None if model_normalizes else _input_alarm(values, low, high)
        if alarm and len(panels) < _MOST_INPUT_CHANNELS:
            fix = f"Set {key}.normalize as in training; it is now {normalization.description}."
            if np.ptp(values) == 0:
                fix = "Look elsewhere with --at."
            remarks.append(("Warning", f"{title} is fed as {_span(values)}: {alarm}. {fix}"))
        facts = f"raw {_span(_pooled(own))}, fed as {_span(values)}"
        window = usual or _window_of(values)
        panels.append(
            Panel(title, facts, alarm, fed, window, "suspect" if alarm and not usual else "grey")
        )
    return panels[:_MOST_INPUT_CHANNELS], remarks


def _input_alarm(values: NDArray[Any], low: float, high: float) -> str | None:
    if np.ptp(values) == 0:
        return "blank here"
    if max(-low, high) > _LARGEST_USUAL_INPUT:
        return "far outside [-1, 1]"
    return "almost no contrast" if np.ptp(values) < _LEAST_USUAL_CONTRAST else None


def output_panels(
    key: str, output: OutputPlan, values: Sections, inside: Sections
) -> tuple[list[Panel], Remarks]:
    """Make the panels and remarks for an output, from `values` before argmax and quantising."""
    name = output.path.rpartition("/")[2]
    kept = np.concatenate([v[:, flags] for v, flags in zip(values, inside, strict=True)], axis=1)
    remarks = [*_output_remarks(key, output, kept)]
    remarks += _not_drawn(key, len(kept), _MOST_OUTPUT_CHANNELS)
    panels = [_classes(name, values, kept, inside)] if output.argmax else []
    for index, channel in enumerate(output.channels[:_MOST_OUTPUT_CHANNELS]):
        own, alarm = kept[index], None
        look: Literal["grey", "signed", "clipped"]
        if output.range:
            window, look = (min(output.range), max(output.range)), "clipped"
            if share := _clipped_share(own, output):
                alarm = f"{_percent(share)} outside {format_list(output.range)}"
        elif kept.min() >= 0 and kept.max() <= 1:
            window, look = (0.0, 1.0), "grey"
        elif own.min() < 0 < own.max():
            largest = float(np.abs(own).max())
            window, look = (-largest, largest), "signed"
        else:
            window, look = _window_of(own), "grey"
        if _may_be_logits(output, kept):
            alarm = "not probabilities"
        elif _is_activated_twice(output, kept):
            alarm = "a second sigmoid?"
        activation = "no activation" if output.activation == "none" else output.activation
        facts = f"{_span(own)}, {activation}"
        sections = [section[index] for section in values]
        title = f"{name}, channel {channel}"
        panels.append(Panel(title, facts, alarm, sections, window, look, inside))
    return panels, remarks


def _classes(name: str, values: Sections, kept: NDArray[Any], inside: Sections) -> Panel:
    shares = np.bincount(kept.argmax(0)) / kept.shape[1]
    commonest = [n for n in np.argsort(-shares, kind="stable")[:3] if shares[n]]
    facts = "class " + ", ".join(f"{n}: {_percent(shares[n])}" for n in commonest)
    sections = [section.argmax(0) for section in values]
    return Panel(f"{name}, argmax", facts, None, sections, (0, len(kept) - 1), "classes", inside)


def _output_remarks(key: str, output: OutputPlan, kept: NDArray[Any]) -> Iterator[tuple[str, str]]:
    found = f"{key} runs from {_span(kept)}"
    activate = "If the model returns logits, set model.activation to sigmoid or softmax"
    if output.range and (share := _clipped_share(kept, output)):
        widen = f"{key}.range or store float32"
        fix = f"{activate}; else widen {widen}" if output.activation == "none" else f"Widen {widen}"
        loss = f"{_percent(share)} of its values would be clipped to {format_list(output.range)}"
        yield "Warning", f"{found}, so {loss}. {fix}."
    if output.dtype == "float16" and np.abs(kept).max() > np.finfo(np.float16).max:
        yield "Warning", f"{found}, which float16 can't hold. Store float32."
    if _may_be_logits(output, kept):
        yield "Note", f"{found}, so it holds no probabilities. {activate}."
    if _is_activated_twice(output, kept):
        cause = "as after a sigmoid of probabilities. If the model has its own sigmoid"
        yield "Warning", f"{found}, {cause}, set the activation to none."
    if kept.shape[1] > 1 and np.ptp(kept, axis=1).max() <= 1e-4 * np.abs(kept).max():
        fix = "Check input.normalize and model.weights, or look elsewhere with --at."
        yield "Warning", f"{key} is the same everywhere here. {fix}"


def _may_be_logits(output: OutputPlan, kept: NDArray[Any]) -> bool:
    unchanged = output.activation == "none" and not (output.range or output.argmax)
    return unchanged and bool(kept.min() < 0 or kept.max() > 1)


def _is_activated_twice(output: OutputPlan, kept: NDArray[Any]) -> bool:
    low, high = _SIGMOID_OF_0_AND_1
    return output.activation == "sigmoid" and bool(low <= kept.min() and kept.max() <= high)


def _clipped_share(values: NDArray[Any], output: OutputPlan) -> float:
    assert output.range
    return float(np.mean((values < min(output.range)) | (values > max(output.range))))


def _not_drawn(key: str, channels: int, most: int) -> Remarks:
    text = f"Of the {channels} channels of {key}, the first {most} are shown."
    return [("Note", text)] if channels > most else []


def _pooled(sections: Sections) -> NDArray[Any]:
    return np.concatenate([section.ravel() for section in sections])


def _window_of(values: NDArray[Any]) -> Window:
    low, high = float(values.min()), float(values.max())
    return (low, high) if low < high else (low - max(1, abs(low)), high + max(1, abs(high)))


def _span(values: NDArray[Any]) -> str:
    ends = float(values.min()), float(values.max())
    negligible = 1e-4 * max(map(abs, ends)) if max(map(abs, ends)) <= 1 else 0
    return " to ".join(format_value(end if abs(end) > negligible else 0) for end in ends)


def format_value(value: float) -> str:
    return f"{value:.0f}" if 999 < abs(value) < 1e6 else f"{value + 0.0:.3g}"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"
