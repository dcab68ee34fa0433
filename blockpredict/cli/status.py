"""`status`: one job with a map of its blocks, or a table of many."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from blockpredict.cli.job_table import say_job, say_job_table, say_remarks
from blockpredict.cli.terminal import say, say_aside, say_json, stdout_kept_clean
from blockpredict.config.quantities import format_amount, format_duration
from blockpredict.jobs.job import Job, Jobs
from blockpredict.scheduler.progress import Progress
from blockpredict.tools.status import STATES, Status, read_statuses, remedy

_SYMBOLS = " #.>X"  # as STATES
_MAP_ROWS, _MAP_COLUMNS, _MAP_PANELS = 8, 64, 8
_MOST_ROWS = 3


def show_statuses(jobs: Jobs, as_json: bool) -> None:
    with stdout_kept_clean():
        statuses = list(read_statuses(jobs, say_aside))
    job, first = statuses[0]
    if first.error and not jobs.is_many:
        raise first.error
    if as_json and jobs.is_many:
        say_json({"jobs": [{"values": job.values, **each.as_json()} for job, each in statuses]})
    elif as_json:
        say_json(first.as_json())
    elif len(statuses) > 1 or first.error:
        _say_table(statuses)
    elif first.stages:
        say_job(job, _rows(first))
    else:
        absent = f"no run in {job.config.run_folder} has written {job.config.output[0].path}"
        say_job(job, [])
        say(f"Not started: {absent}.")


def pace(progress: Progress) -> str:
    parts = [f"{len(progress.failures)} failed"] if progress.failures else []
    if progress.voxels_per_second:
        parts.append(format_amount(progress.voxels_per_second, "voxel/s"))
    if progress.seconds_left:
        parts.append(f"{format_duration(progress.seconds_left)} left")
    parts.append(
        f"{len(progress.workers)} worker(s)" if progress.workers else "waiting for workers"
    )
    parts += [f"{count} job(s) pending ({why})" for why, count in progress.pending_jobs.items()]
    return ", ".join(parts)


def time_shares(progress: Progress) -> str:
    total = sum(progress.worker_seconds.values()) or 1
    return ", ".join(f"{name} {part / total:.0%}" for name, part in progress.worker_seconds.items())


def _state(status: Status) -> str:
    states = {
        "unreadable": status.error,
        "complete": status.is_complete,
        "running": status.session,
        "stale": status.is_stale,
        "failed": status.failures,
        "stopped": status.stages,
    }
    return next((state for state, holds in states.items() if holds), "not started")


def _state_and_stage(status: Status) -> str:
    state, left = _state(status), [stage for stage in status.stages if stage.left]
    is_midway = state != "stale" and left and len(status.stages) > 1
    return f"{state} at {left[0].title}" if is_midway else state


def _say_table(statuses: Sequence[tuple[Job, Status]]) -> None:
    def cells(group: Sequence[Status]) -> list[str]:
        states = ", ".join(f"{n:,} {state}" for state, n in Counter(map(_state, group)).items())
        stages = [stage for status in group for stage in status.stages]
        return [
            _state_and_stage(group[0]) if len(group) == 1 else states,
            f"{sum(stage.done for stage in stages):,}",
            f"{sum(stage.total - stage.masked for stage in stages):,}",
            f"{sum(len(status.failures) for status in group):,}",
        ]

    say_job_table(["State", "Done", "Blocks", "Failed"], statuses, cells)
    failures = [(job, f"{f.block}: {f.cause}") for job, each in statuses for f in each.failures]
    say_remarks("Failed", failures + [(job, str(s.error)) for job, s in statuses if s.error])
    say_remarks("Changed", ((job, c.cause) for job, each in statuses for c in each.changes))
    say_remarks("To do", ((job, remedy(each.changes)) for job, each in statuses if each.changes))
    say_remarks("Unchecked", ((job, text) for job, each in statuses for text in each.unchecked))


def _rows(status: Status) -> Iterator[tuple[str, str]]:
    report, session = status.report, status.session
    if session:
        yield "Running", f"process {session.pid} on {session.host}: {pace(report)}"
    elif status.is_complete or status.is_stale:
        yield "State", _state(status)
    else:
        yield "State", "stopped; `blockpredict run` resumes it"
    if status.changes:
        yield "Changed", "\n".join(change.cause for change in status.changes)
        yield "To do", remedy(status.changes)
    yield from _first_few("Failed", [f"{each.block}: {each.cause}" for each in status.failures])
    yield from (("Unchecked", text) for text in status.unchecked)
    yield from _stage_rows(status)
    if any(report.worker_seconds.values()):
        yield "Time", time_shares(report)
    workers = [f"{w.name} on {w.host}, {w.device}: {w.done} done" for w in report.workers]
    yield from _first_few("Workers", workers)
    if status.states is not None and np.ptp(status.states):  # else the counts say it all
        yield "Map", _map(status.states)


def _first_few(label: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    if len(lines) > _MOST_ROWS:
        shown = _MOST_ROWS - 1
        lines = [*lines[:shown], f"and {len(lines) - shown:,} more; --json lists all"]
    if lines:
        yield label, "\n".join(lines)


def _stage_rows(status: Status) -> Iterator[tuple[str, str]]:
    """Give counts for the main stage, the next one and any that has begun. Only name the rest."""
    failed = Counter(failure.stage for failure in status.failures)
    others: dict[str, list[str]] = {"Done": [], "Waiting": []}
    first_left = next((stage for stage in status.stages if stage.left), None)
    for stage in status.stages:
        has_begun = stage.left and (stage.done or failed[stage.name])
        if stage.is_main or stage is first_left or has_begun:
            counts = {"failed": failed[stage.name], "masked": stage.masked}
            rest = "".join(f", {count:,} {name}" for name, count in counts.items() if count)
            yield stage.title, f"{stage.done:,} of {stage.total:,} done{rest}"
        else:
            others["Waiting" if stage.left else "Done"].append(stage.title)
    yield from ((label, ", ".join(titles)) for label, titles in others.items() if titles)


def _map(cells: NDArray[np.uint8]) -> str:
    """Draw a panel of y by x for each range of z."""
    depth, _, width = cells.shape
    panels = min(depth, _MAP_PANELS, max(3, _MAP_COLUMNS // (width + 1)))
    for axis, most in enumerate((panels, _MAP_ROWS, _MAP_COLUMNS // panels - 1)):
        starts = sorted({part * cells.shape[axis] // most for part in range(most)})
        cells = np.maximum.reduceat(cells, starts, axis)
    rows = [
        "|" + "|".join("".join(_SYMBOLS[state] for state in line) for line in row) + "|"
        for row in cells.swapaxes(0, 1)
    ]
    legend = ", ".join(f"{_SYMBOLS[state]!r} {STATES[state]}" for state in np.unique(cells))
    axes = "y down, x across" + ", z by panel" * (panels > 1)
    return "\n".join([*rows, f"{legend}; {axes}"])
