"""A run's status, with a map of its blocks."""

from collections.abc import Iterator

from blockpredict.config.quantities import format_amount, format_duration
from blockpredict.scheduler.progress import Progress
from blockpredict.tools.status import STATES, Status, shrunk

_SYMBOLS = " #.>X"  # as STATES
_MAP_ROWS, _MAP_COLUMNS, _MAP_PANELS = 10, 64, 8
_MOST_ROWS = 10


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


def status_rows(status: Status) -> Iterator[tuple[str, str]]:
    report, session = status.report, status.session
    if session:
        yield "Running", f"process {session.pid} on {session.host}: {pace(report)}"
    else:
        yield "State", "complete" if status.complete else "stopped; `blockpredict run` resumes it"
    for stage, blocks in zip(status.stages, status.counts, strict=True):
        failed = sum(failure.stage == stage.number for failure in status.failures)
        counts = f"{blocks['done']:,} done, {failed:,} failed, {blocks['masked']:,} masked"
        yield stage.title, f"{counts}, of {blocks['total']:,}"
    if any(report.worker_seconds.values()):
        yield "Time", time_shares(report)
    workers = [f"{w.name} on {w.host}, {w.device}: {w.done} done" for w in report.workers]
    failures = [f"{failure.block}: {failure.cause}" for failure in status.failures]
    for label, lines in (("Workers", workers), ("Failed", failures)):
        if lines:
            more = [f"and {len(lines) - _MOST_ROWS} more; --json lists all"] * (
                len(lines) > _MOST_ROWS
            )
            yield label, "\n".join(lines[:_MOST_ROWS] + more)
    yield "Map", _map(status)


def _map(status: Status) -> str:
    """Draw a panel of y by x for each range of z."""
    depth, _, width = status.states.shape
    panels = min(depth, _MAP_PANELS, max(3, _MAP_COLUMNS // (width + 1)))
    cells = shrunk(status.states, (panels, _MAP_ROWS, _MAP_COLUMNS // panels - 1))
    rows = [
        "|" + "|".join("".join(_SYMBOLS[state] for state in line) for line in row) + "|"
        for row in cells.swapaxes(0, 1)
    ]
    legend = ", ".join(
        f"{symbol!r} {state}" for symbol, state in zip(_SYMBOLS, STATES, strict=True)
    )
    axes = "y down, x across" + ", z from panel to panel" * (panels > 1)
    return "\n".join([*rows, legend, axes])
