"""`score`: the scores of one job, or a ranking of many."""

from collections.abc import Iterator, Sequence
from typing import Any

from blockpredict.cli.job_table import say_job
from blockpredict.cli.terminal import say_aside, say_json, say_rows, say_table, stdout_kept_clean
from blockpredict.config.yaml_text import parse_yaml
from blockpredict.jobs.job import Jobs
from blockpredict.tools.metrics import IOUS
from blockpredict.tools.score import Reference, Score, Scored, score_jobs

_COLUMNS = {
    "erl": ("ERL", "{:,.7g}"),
    "max_erl": ("Max ERL", "{:,.7g}"),
    "merges": ("Merges", "{:,}"),
    "splits": ("Splits", "{:,}"),
    "voi_split": ("VOI split", "{:.3f}"),
    "voi_merge": ("VOI merge", "{:.3f}"),
    "adapted_rand": ("Rand error", "{:.3f}"),
    **{f"f1 {iou}": (f"F1 {iou}", "{:.3f}") for iou in IOUS},
    "dice": ("Dice", "{:.3f}"),
    "best_dice": ("Best Dice", "{:.3f}"),
    "best_threshold": ("Best threshold", "{:.3f}"),
}


def show_scores(
    jobs: Jobs,
    truth: str | None,
    keys: Sequence[str] = (),
    skeletons: str | None = None,
    units: str | None = None,
    as_json: bool = False,
) -> None:
    pairs = (key.partition("=") for key in keys)
    settings = {name: parse_yaml(value, f"--truth-set {name}")[0] for name, _, value in pairs}
    reference = Reference(None if truth is None else settings | {"path": truth}, skeletons, units)
    with stdout_kept_clean():
        scored, errors = score_jobs(jobs, reference, say_aside)
    if as_json and jobs.is_many:
        fields = [{"values": each.job.values, **_as_json(each)} for each in scored]
        fields += [{"values": job.values, "error": str(error)} for job, error in errors if error]
        say_json({"jobs": fields})
    elif as_json and scored:
        say_json(_as_json(scored[0]))
    elif len(errors) == len(scored) == 1:
        say_job(scored[0].job, _rows(scored[0]))
    elif scored:
        _show_table(scored)
    jobs.raise_for_failures(errors)


def _as_json(scored: Scored) -> dict[str, Any]:
    outputs = [
        each.model_dump(exclude_none=True) if isinstance(each, Score) else {"error": str(each)}
        for each in scored.outputs
    ]
    return scored.first.model_dump(exclude_none=True) | {"outputs": outputs}


def _rows(scored: Scored) -> Iterator[tuple[str, str]]:
    for each in scored.outputs:
        if not isinstance(each, Score):
            yield "Note", str(each)
            continue
        counts = {"voxels": each.voxels, "nodes": each.nodes}
        compared = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        yield "Output", f"{each.path}, {compared} compared"
        for part in each.parts:
            kind = "channel" if "channel" in part else "class"
            yield f"{kind.capitalize()} {part[kind]}", _in_words(part)
        if each.voxels and each.channel is None:
            yield "Mean" if each.parts else "Score", _in_words(each.model_dump(exclude_none=True))
        yield from _of_objects(each)
        yield from (("Warning", warning) for warning in each.warnings)


def _of_objects(score: Score) -> Iterator[tuple[str, str]]:
    if score.unlabelled:
        yield (
            "Gaps",
            f"{score.unlabelled:.2%} of the true objects' voxels are 0, and count as split",
        )
    if score.f1 and score.average_precision:
        for iou, f1 in score.f1.items():
            yield f"IoU {iou}", f"F1 {f1:.3f}, average precision {score.average_precision[iou]:.3f}"
    if score.nodes:
        length = f"{score.erl:,.7g} of at most {score.max_erl:,.7g} {score.units or ''}".strip()
        yield "Skeletons", f"ERL {length}, {score.merges:,} merge(s), {score.splits:,} split(s)"


def _in_words(figures: dict[str, Any]) -> str:
    if "voi_split" in figures:
        text = "VOI split {voi_split:.3f} and merge {voi_merge:.3f} bits, "
        text += "adapted Rand error {adapted_rand:.3f}"
    elif "best_dice" in figures:
        text = "Dice {dice:.3f} at 0.5, and at best {best_dice:.3f} at {best_threshold:g}"
    else:
        text = "Dice {dice:.3f}"
    return text.format(**figures)


def _show_table(scored: Sequence[Scored]) -> None:
    scores = [each.first for each in scored]
    figures = [
        score.model_dump(exclude_none=True) | {f"f1 {k}": v for k, v in (score.f1 or {}).items()}
        for score in scores
    ]
    shown = [name for name in _COLUMNS if any(name in each for each in figures)]
    rows = [
        [
            each.job.name + (f" (channel {own['channel']})" if "channel" in own else ""),
            *(_COLUMNS[name][1].format(own[name]) if name in own else "" for name in shown),
        ]
        for each, own in zip(scored, figures, strict=True)
    ]
    say_table([["Job, best first", *(_COLUMNS[name][0] for name in shown)], *rows])
    warnings = dict.fromkeys(warning for score in scores for warning in score.warnings)
    say_rows(("Warning", warning) for warning in warnings)
