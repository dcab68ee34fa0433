"""What `tune` says: a row for each trial as it ends, then the cost and the settings to use."""

from collections.abc import Iterator

from blockpredict.config.quantities import format_amount, format_duration
from blockpredict.machine.devices import planned_device
from blockpredict.tasks.predict.tune import Fixing, Trial, Tuner

_ROW = "{:<10}{:<9}{:>16}{:>13}{:>15}{:>12}{:>16}"
_HEADER = (
    "precision",
    "compile",
    "speed",
    "peak memory",
    "largest error",
    "mean error",
    "labels changed",
)


def tuning_report(tuner: Tuner, with_compile: bool) -> Iterator[tuple[str, str]]:
    workers, trials = tuner.plan.config.workers, []
    yield "Device", tuner.device_name
    if workers.on_cluster and planned_device(workers) != tuner.device:
        advice = "Tune on a node like theirs: these figures and settings do not carry over."
        yield "Warning", f"The workers will use {planned_device(workers)}. {advice}"
    yield "", _ROW.format(*_HEADER)
    for trial in tuner.trials(with_compile):
        trials.append(trial)
        yield "", _row(trial)
    full, fastest = tuner.best(trials, exact=True), tuner.best(trials, exact=False)
    yield "", "Errors are against float32, before rounding to the output's dtype.\n"
    for problem in dict.fromkeys(trial.problem for trial in trials):
        if problem and not _fits_a_row(problem):
            yield "Failed", problem
    if fixing := tuner.fixing(trials[0]):
        yield "Fixed", _describe(fixing)
    yield "Disk", f"about {format_amount(tuner.stored_bytes, 'B')}, judging by this tile"
    for trial in dict.fromkeys([full, fastest]):
        seconds = tuner.seconds_for(trial)
        cost = f"{seconds / 3600:.3g} device-hours ({format_duration(seconds)})"
        condition = ", if its error is acceptable" if trial is not full else ""
        yield "Cost", f"{cost} in {trial.precision}{condition}, with:"
        yield "", f"model:\n  precision: {trial.precision}\n  compile: {str(trial.compile).lower()}"


def _describe(fixing: Fixing) -> str:
    speed, change = format_amount(fixing.voxels_per_second, "voxel/s"), fixing.change
    return (
        f"`statistics: fixed` gives about {speed} in float32, {fixing.times_as_fast:.2g} times the "
        f"speed of `tile`.\nIt changes {change.labels:.2%} of the labels here, and values by "
        f"{change.mean:.2g} on average and {change.largest:.2g} at most."
    )


def _fits_a_row(problem: str) -> bool:
    return len(problem) <= 56 and "\n" not in problem


def _row(trial: Trial) -> str:
    settings = trial.precision, "yes" if trial.compile else "no"
    if trial.problem:
        problem = trial.problem if _fits_a_row(trial.problem) else "failed; see below"
        return "{:<10}{:<9}{}".format(*settings, problem)
    figures = (
        format_amount(trial.voxels_per_second, "voxel/s"),
        format_amount(trial.peak_bytes, "B"),
    )
    errors = f"{trial.error.largest:.2g}", f"{trial.error.mean:.2g}", f"{trial.error.labels:.2%}"
    row = _ROW.format(*settings, *figures, *errors)
    return f"{row}  ({format_duration(trial.set_up_seconds)} to compile)" if trial.compile else row
