"""`score`: the scores of one job, or a ranking of many."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from blockpredict.cli.job_table import say_job
from blockpredict.cli.terminal import say_aside, say_json, say_rows, say_table, stdout_kept_clean
from blockpredict.config import VolumeConfig
from blockpredict.config.templates import PLACEHOLDER, fill
from blockpredict.config.yaml_text import parse_yaml
from blockpredict.errors import BlockpredictError, RefusedError
from blockpredict.jobs.effort import CHECKING
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.outlook import ChangesOfJobs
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


def show_scores(jobs: Jobs, truth: str, keys: Sequence[str] = (), as_json: bool = False) -> None:
    """Score the jobs that no other selected job reads, and list the best first."""
    search, selected = ChangesOfJobs(jobs, CHECKING, say_aside), set(jobs.selected)
    scored: list[tuple[Job, Scores]] = []
    errors: list[tuple[Job, BlockpredictError | None]] = []
    for job in (each for each in jobs.selected if selected.isdisjoint(each.readers)):
        volume = _volume(_path_for(job, truth) if job.combinations else truth, keys)
        try:
            with stdout_kept_clean():
                scored.append((job, score_job(job.config, search.of(job), volume)))
            errors.append((job, None))
        except BlockpredictError as error:
            errors.append((job, error))
    scored.sort(key=lambda each: _first(each[1]).badness)
    if as_json and jobs.is_many:
        fields = [{"values": job.values, **_as_json(scores)} for job, scores in scored]
        fields += [{"values": job.values, "error": str(error)} for job, error in errors if error]
        say_json({"jobs": fields})
    elif as_json and scored:
        say_json(_as_json(scored[0][1]))
    elif len(errors) == len(scored) == 1:
        say_job(scored[0][0], _rows(scored[0][1]))
    elif scored:
        _show_table([(job, _first(scores)) for job, scores in scored])
    jobs.raise_for_failures(errors)


def _path_for(job: Job, truth: str) -> str:
    # A later step need not use a name that chose its input.
    first = job.combinations[0]
    known = {n: v for n, v in first.items() if all(row[n] == v for row in job.combinations)}
    for match in PLACEHOLDER.finditer(truth):
        if match[1] not in known:
            raise RefusedError(
                f"--truth has {match[0]}, but the job {job.name} has no such name. "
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


def _show_table(jobs: Sequence[tuple[Job, Score]]) -> None:
    figures = [score.model_dump(exclude_none=True) for _, score in jobs]
    shown = [name for name in _FIGURES if any(name in each for each in figures)]
    rows = [
        [
            job.name + ("" if score.channel is None else f" (channel {score.channel})"),
            *(f"{own[name]:.3f}" if name in own else "" for name in shown),
        ]
        for (job, score), own in zip(jobs, figures, strict=True)
    ]
    say_table([["Job, best first", *map(_FIGURES.__getitem__, shown)], *rows])
    warnings = dict.fromkeys(warning for _, score in jobs for warning in score.warnings)
    say_rows(("Warning", warning) for warning in warnings)
