"""The preview of a prediction: a panel for each channel, with warnings about its values."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from blockpredict.config import key_of
from blockpredict.config.quantities import format_list
from blockpredict.tasks.panels import (
    Cuts,
    Panel,
    Remarks,
    Sections,
    TaskPreview,
    as_sections,
    not_drawn,
    span,
    window_of,
)
from blockpredict.tasks.predict.other_statistics import Difference, with_other_statistics
from blockpredict.tasks.predict.plain_predictions import plain_predictions
from blockpredict.tasks.predict.plan import PredictOutput, PredictPlan
from blockpredict.tasks.predict.sources import PredictSources

_MOST_OUTPUT_CHANNELS = 16
_SIGMOID_OF_0_AND_1 = (0.5, 0.7311)


def preview_prediction(plan: PredictPlan, sources: PredictSources, cuts: Cuts) -> TaskPreview:
    needs_usual_range = not sources.model.normalizes
    results = _predicted(plan, sources, cuts)
    per_tile = None
    if plan.model.fixes_norms:
        per_tile = _predicted(*with_other_statistics(plan, sources), cuts)
    panels, remarks = list[Panel](), Remarks()
    for index, output in enumerate(plan.outputs):
        key = key_of("output", index, len(plan.outputs))
        made, said = _output_panels(key, output, results[index], cuts.inside)
        panels, remarks = panels + made, remarks + said
        if per_tile:
            panel, note = _effect_of_fixing(key, output, results[index], per_tile[index], cuts)
            panels, remarks = [*panels, panel], [*remarks, ("Note", note)]
    return TaskPreview(panels, remarks, needs_usual_range)


def _predicted(plan: PredictPlan, sources: PredictSources, cuts: Cuts) -> list[Sections]:
    """Return the sections of each output."""
    with plain_predictions(plan, sources) as predict:
        return [as_sections(each) for each in zip(*map(predict, cuts.rois), strict=True)]


def _effect_of_fixing(
    key: str, output: PredictOutput, fixed: Sections, per_tile: Sections, cuts: Cuts
) -> tuple[Panel, str]:
    """Draw and say how far fixed statistics have moved the values from those of each tile's."""
    found = Difference.between(
        [_kept(fixed, cuts.inside)], [_kept(per_tile, cuts.inside)], [output]
    )
    note = (
        f"Against `statistics: tile`, {found.labels:.2%} of the labels of {key} differ here. Its "
        f"values differ by {found.mean:.2g} on average, and by {found.largest:.2g} at most."
    )
    sections = [np.abs(a - b).max(0) for a, b in zip(fixed, per_tile, strict=True)]
    title = f"{output.path.rpartition('/')[2]}, fixed against tile"
    caption = f"{found.labels:.2%} of labels, up to {found.largest:.2g}"
    return Panel(title, caption, None, sections, (0, found.largest or 1), "grey", cuts.inside), note


def _kept(values: Sections, inside: Sections) -> NDArray[Any]:
    """Return the values inside the mask, as (channel, voxel)."""
    return np.concatenate([v[:, flags] for v, flags in zip(values, inside, strict=True)], axis=1)


def _output_panels(
    key: str, output: PredictOutput, values: Sections, inside: Sections
) -> tuple[list[Panel], Remarks]:
    """Make the panels and remarks for an output, from `values` before argmax and quantising."""
    name = output.path.rpartition("/")[2]
    kept = _kept(values, inside)
    remarks = [*_output_remarks(key, output, kept)]
    remarks += not_drawn(key, len(kept), _MOST_OUTPUT_CHANNELS)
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
            window, look = window_of(own), "grey"
        if _may_be_logits(output, kept):
            alarm = "not probabilities"
        elif _is_activated_twice(output, kept):
            alarm = "a second sigmoid?"
        activation = "no activation" if output.activation == "none" else output.activation
        caption = f"{span(own)}, {activation}"
        sections = [section[index] for section in values]
        title = f"{name}, channel {channel}"
        panels.append(Panel(title, caption, alarm, sections, window, look, inside))
    return panels, remarks


def _classes(name: str, values: Sections, kept: NDArray[Any], inside: Sections) -> Panel:
    shares = np.bincount(kept.argmax(0)) / kept.shape[1]
    commonest = [n for n in np.argsort(-shares, kind="stable")[:3] if shares[n]]
    caption = "class " + ", ".join(f"{n}: {_percent(shares[n])}" for n in commonest)
    sections = [section.argmax(0) for section in values]
    return Panel(f"{name}, argmax", caption, None, sections, (0, len(kept) - 1), "classes", inside)


def _output_remarks(
    key: str, output: PredictOutput, kept: NDArray[Any]
) -> Iterator[tuple[str, str]]:
    found = f"{key} runs from {span(kept)}"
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


def _may_be_logits(output: PredictOutput, kept: NDArray[Any]) -> bool:
    unchanged = output.activation == "none" and not (output.range or output.argmax)
    return unchanged and bool(kept.min() < 0 or kept.max() > 1)


def _is_activated_twice(output: PredictOutput, kept: NDArray[Any]) -> bool:
    low, high = _SIGMOID_OF_0_AND_1
    return output.activation == "sigmoid" and bool(low <= kept.min() and kept.max() <= high)


def _clipped_share(values: NDArray[Any], output: PredictOutput) -> float:
    assert output.range
    return float(np.mean((values < min(output.range)) | (values > max(output.range))))


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"
