"""`score`: the scores of one job, or a ranking of many."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from blockpredict.cli.terminal import say_json, say_rows, say_table
from blockpredict.config import Config, VolumeConfig
from blockpredict.config.templates import PLACEHOLDER, fill
from blockpredict.config.yaml_text import parse_yaml
from blockpredict.errors import BlockpredictError, RefusedError
from blockpredict.jobs.expanding import Entry, Experiment
from blockpredict.scheduler.running import raise_for_failures
from blockpredict.tools.experiment_status import job_statuses
from blockpredict.tools.score import Score, score_job

Scores = Sequence[Score | RefusedError]
_FIGURES = {
    "voi_split": "VOI split",
    "voi_merge": "VOI merge",
    "adapted_rand": "Rand error",
    "dice": "Dice",
    "best_dice": "Best Dice",
    "best_threshold": "Best threshold",
}


def show_score(config: Config, truth: str, keys: Sequence[str], as_json: bool) -> None:
    scores = score_job(config, _volume(truth, keys))
    if as_json:
        say_json(_as_json(scores))
    else:
        say_rows(_rows(scores))


def show_ranking(experiment: Experiment, truth: str, keys: Sequence[str], as_json: bool) -> None:
    """Score the jobs that no other selected job reads, and list the best first."""
    statuses = dict(job_statuses(experiment))
    scored: list[tuple[Entry, Scores]] = []
    errors: list[tuple[Entry, BlockpredictError | None]] = []
    for entry in (each for each in statuses if statuses.keys().isdisjoint(each.readers)):
        volume = _volume(_path_for(entry, truth), keys)
        try:
            if statuses[entry].get("stale"):
                raise RefusedError("It is stale: a job that it reads has changed. Use `run` first.")
            scored.append((entry, score_job(entry.config, volume)))
            errors.append((entry, None))
        except BlockpredictError as error:
            errors.append((entry, error))
    scored.sort(key=lambda job: _first(job[1]).badness)
    if as_json:
        jobs = [{"values": entry.values, **_as_json(scores)} for entry, scores in scored]
        jobs += [{"values": entry.values, "error": str(error)} for entry, error in errors if error]
        say_json({"jobs": jobs})
    elif len(errors) == len(scored) == 1:
        say_rows([("Job", scored[0][0].name), *_rows(scored[0][1])])
    elif scored:
        _show_table([(entry, _first(scores)) for entry, scores in scored])
    raise_for_failures(errors)


def _path_for(entry: Entry, truth: str) -> str:
    # A later step need not use a name that chose its input.
    first = entry.combinations[0]
    known = {n: v for n, v in first.items() if all(row[n] == v for row in entry.combinations)}
    for match in PLACEHOLDER.finditer(truth):
        if match[1] not in known:
            raise RefusedError(
                f"--truth has {match[0]}, but the job {entry.name} has no such name. "
                f"Its names are: {', '.join(known)}."
            )
    return str(fill(truth, known))


def _volume(path: str, keys: Sequence[str]) -> VolumeConfig:
    pairs = (key.partition("=") for key in keys)
    settings = {name: parse_yaml(value, f"--truth-set {name}")[0] for name, _, value in pairs}
    try:
        return VolumeConfig.model_validate(settings | {"path": path})
    except ValidationError as error:
        first = error.errors()[0]
        name = next(iter(first["loc"]), "path")
        where = f"--truth {path!r}" if name == "path" else f"--truth-set {name}"
        raise RefusedError(f"{where}: {first['msg']}.") from error


def _first(scores: Scores) -> Score:
    return next(each for each in scores if isinstance(each, Score))


def _as_json(scores: Scores) -> dict[str, Any]:
    outputs = [
        each.model_dump(exclude_none=True) if isinstance(each, Score) else {"error": str(each)}
        for each in scores
    ]
    return _first(scores).model_dump(exclude_none=True) | {"outputs": outputs}


def _rows(scores: Scores) -> Iterator[tuple[str, str]]:
    for each in scores:
        if not isinstance(each, Score):
            yield "Note", str(each)
            continue
        yield "Output", f"{each.path}, {each.voxels:,} voxels compared"
        for part in each.parts:
            kind = "channel" if "channel" in part else "class"
            yield f"{kind.capitalize()} {part[kind]}", _in_words(part)
        if each.channel is None:
            yield "Mean" if each.parts else "Score", _in_words(each.model_dump(exclude_none=True))
        yield from (("Warning", warning) for warning in each.warnings)


def _in_words(figures: dict[str, Any]) -> str:
    if "voi_split" in figures:
        text = "VOI split {voi_split:.3f} and merge {voi_merge:.3f} bits, "
        text += "adapted Rand error {adapted_rand:.3f}"
    elif "best_dice" in figures:
        text = "Dice {dice:.3f} at 0.5, and at best {best_dice:.3f} at {best_threshold:g}"
    else:
        text = "Dice {dice:.3f}"
    return text.format(**figures)


def _show_table(jobs: Sequence[tuple[Entry, Score]]) -> None:
    figures = [score.model_dump(exclude_none=True) for _, score in jobs]
    shown = [name for name in _FIGURES if any(name in each for each in figures)]
    rows = [
        [
            entry.name + ("" if score.channel is None else f" (channel {score.channel})"),
            *(f"{own[name]:.3f}" if name in own else "" for name in shown),
        ]
        for (entry, score), own in zip(jobs, figures, strict=True)
    ]
    say_table([["Job, best first", *map(_FIGURES.__getitem__, shown)], *rows])
    warnings = dict.fromkeys(warning for _, score in jobs for warning in score.warnings)
    say_rows(("Warning", warning) for warning in warnings)
