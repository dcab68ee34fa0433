"""`tune`: prints a row for each trial as it ends, then the cost and the settings to use."""

from blockpredict.cli.terminal import say, say_rows
from blockpredict.config import Config
from blockpredict.config.quantities import format_amount, format_duration
from blockpredict.machine.devices import planned_device
from blockpredict.tools.tune import Trial, Tuner
from blockpredict.volumes.sources import Sources

_ROW = "{:<10}{:<9}{:>16}{:>13}{:>15}{:>12}"


def show_tuning(config: Config, with_compile: bool) -> None:
    tuner, trials = Tuner(config, Sources(config)), []
    say_rows([("Device", tuner.device_name)])
    if config.workers.on_cluster and planned_device(config.workers) != tuner.device:
        advice = "Tune on a node like theirs: these figures and settings do not carry over."
        say_rows([("Warning", f"The workers will use {planned_device(config.workers)}. {advice}")])
    say(
        _ROW.format("precision", "compile", "speed", "peak memory", "largest error", "mean error"),
        "bold",
    )
    for trial in tuner.trials(with_compile):
        trials.append(trial)
        say(_row(trial))
    full, fastest = tuner.best(trials, exact=True), tuner.best(trials, exact=False)
    say("Errors are against float32, before rounding to the output's dtype.\n")
    for problem in dict.fromkeys(trial.problem for trial in trials):
        if problem and not _fits_a_row(problem):
            say_rows([("Failed", problem)])
    say_rows([("Disk", f"about {format_amount(tuner.stored_bytes, 'B')}, judging by this tile")])
    for trial in dict.fromkeys([full, fastest]):
        seconds = tuner.seconds_for(trial)
        cost = f"{seconds / 3600:.3g} device-hours ({format_duration(seconds)})"
        condition = ", if its error is acceptable" if trial is not full else ""
        say_rows([("Cost", f"{cost} in {trial.precision}{condition}, with:")])
        say(f"model:\n  precision: {trial.precision}\n  compile: {str(trial.compile).lower()}")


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
    row = _ROW.format(*settings, *figures, f"{trial.largest_error:.2g}", f"{trial.mean_error:.2g}")
    return f"{row}  ({format_duration(trial.set_up_seconds)} to compile)" if trial.compile else row
