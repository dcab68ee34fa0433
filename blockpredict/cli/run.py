"""`run`: a job's plan, a progress bar or plain lines, and a summary."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import rich.progress

from blockpredict.cli.job_table import MOST_REMARKS
from blockpredict.cli.plan import plan_rows
from blockpredict.cli.status import pace, time_shares
from blockpredict.cli.terminal import console, fitted, say, say_rows
from blockpredict.config.quantities import format_amount, format_duration, format_list
from blockpredict.jobs.job import Jobs
from blockpredict.jobs.planner import Decision
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.plans import Plan
from blockpredict.scheduler.job import JobRun
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.progress import Progress
from blockpredict.scheduler.scheduler import run_jobs
from blockpredict.tasks.task import task_named
from blockpredict.tools.summary import job_warnings, summarize

_LINE_SECONDS = (5.0, 300.0)  # between plain lines, at first and later


def show_run(
    jobs: Jobs, serial: bool = False, overwrite: bool = False, redo: Redo = NO_REDO
) -> list[JobRun]:
    """Run with a progress bar and a summary. Raises if a job is not complete."""
    display = _ManyJobs(len(jobs.selected)) if jobs.is_many else _OneJob(serial)
    try:
        runs = run_jobs(jobs, display, serial, overwrite, redo)
    finally:
        display.stop_bar()
    with contextlib.suppress(OSError):
        display.sum_up(runs)
    jobs.raise_for_failures([(each.job, each.error) for each in runs])
    return runs


class _Display(Observer):
    """Shows a run. It ignores a terminal that has gone, so that the run can end its workers."""

    def __init__(self) -> None:
        self._console = console()
        self._bar: rich.progress.Progress | None = None
        self._start, self._line_at = time.monotonic(), 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def show_bar(self, progress: Progress, text: str) -> None:
        """Update the bar, or without a terminal print a line now and then."""
        total = progress.total - progress.masked
        with contextlib.suppress(OSError):
            if self._console.is_terminal or self._console.is_jupyter:
                bar = self._bar or self._start_bar()
                bar.update(bar.task_ids[0], completed=progress.done, total=total, description=text)
            elif self.seconds >= self._line_at:
                pause = min(max(self.seconds / 10, _LINE_SECONDS[0]), _LINE_SECONDS[1])
                self._line_at = self.seconds + pause
                say(f"{progress.done:,}/{total:,} blocks, {text}")

    def stop_bar(self) -> None:
        with contextlib.suppress(OSError):
            if self._bar:
                self._bar.stop()

    def noted(self, text: str) -> None:
        with contextlib.suppress(OSError):
            (self._console if self._bar else console(stderr=True)).print(text, style="yellow")

    def sum_up(self, runs: Sequence[JobRun]) -> None:
        """Print what is left to say once all jobs have ended."""

    def _start_bar(self) -> rich.progress.Progress:
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("blocks, {task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            # A debugger in the model needs the real ones.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar.add_task("")
        self._bar.start()
        return self._bar


class _OneJob(_Display):
    """Shows a job's plan before it starts, and its summary when it ends."""

    def __init__(self, serial: bool) -> None:
        super().__init__()
        self._serial, self._was_complete = serial, False

    def planned(self, decision: Decision) -> None:
        summary = summarize(decision)
        self._was_complete = summary.complete
        say_rows(() if summary.complete else fitted(plan_rows(summary, serial=self._serial)))

    def progressed(self, progress: Progress) -> None:
        self.show_bar(progress, pace(progress))

    def ended(self, plan: Plan, progress: Progress) -> None:
        self.stop_bar()
        with contextlib.suppress(OSError):
            if self._was_complete:
                paths = (output.path for output in plan.outputs)
                say(f"The run is already complete: {', '.join(paths)}")
                say_rows(("Warning", text) for text in task_named(plan.task).findings(plan))
            else:
                say_rows(_summary(plan, progress))


class _ManyJobs(_Display):
    """Shows all jobs as one bar, with each kind of warning once."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count, self._settled, self._active = count, 0, 0
        self._warnings: set[str] = set()
        self._last: Progress | None = None

    def planned(self, decision: Decision) -> None:
        self._active += 1
        for warning in job_warnings(decision):
            self._warn(warning, f"{decision.plan.outputs[0].path}: {warning}")

    def progressed(self, progress: Progress) -> None:
        self._last = progress
        if self._settled + self._active < self._count:  # the others' blocks are not known yet
            progress = progress.model_copy(update={"seconds_left": None})
        self.show_bar(progress, f"{self._settled:,} of {self._count:,} jobs, {pace(progress)}")

    def ended(self, plan: Plan, progress: Progress) -> None:
        self._active -= 1
        for warning in _clipping_warnings(plan, progress):
            self._warn(warning, warning)

    def settled(self, run: JobRun) -> None:
        self._settled += 1

    def sum_up(self, runs: Sequence[JobRun]) -> None:
        if not (computed := [each.progress.computed for each in runs if each.progress]):
            return
        text = (
            f"{len(computed):,} of {len(runs):,} job(s), {computed.count(0):,} of them already; "
            f"{sum(computed):,} block(s) computed in {format_duration(self.seconds)}"
        )
        say_rows([("Complete" if len(computed) == len(runs) else "Done", text)])
        say_rows([("Time", time_shares(self._last))] if self._last else [])
        outputs = [output for each in runs if each.progress for output in each.job.config.output]
        paths = {path: None for each in outputs for path in (each.path, *each.extra_paths.values())}
        say_rows(fitted([("Outputs", "\n".join(paths))]) if len(paths) <= MOST_REMARKS else [])

    def _warn(self, kind: str, text: str) -> None:
        if kind not in self._warnings and len(self._warnings) < MOST_REMARKS:
            self._warnings.add(kind)
            self.noted(text)


def _summary(plan: Plan, progress: Progress) -> list[tuple[str, str]]:
    text = f"{progress.computed:,} block(s) computed in {format_duration(progress.elapsed)}"
    if progress.voxels:
        text += f", {format_amount(progress.voxels / progress.elapsed, 'voxel/s')}"
    total = progress.total - progress.masked
    state = "Stopped" if progress.left or progress.is_stopped else "Complete"
    rows = [(state, f"{text}; {progress.done:,} of {total:,} done")]
    if progress.computed:
        rows.append(("Time", time_shares(progress)))
    return rows + [("Warning", text) for text in _clipping_warnings(plan, progress)]


def _clipping_warnings(plan: Plan, progress: Progress) -> Iterator[str]:
    for number, output in enumerate(plan.outputs):
        if (clipped := progress.clipped(number)) and output.range:
            share = clipped / (progress.voxels * len(output.channels))
            yield (
                f"{clipped:,} values ({share:.1%}) of {output.path} were clipped to "
                f"{format_list(output.range)}. Check model.activation and output.range."
            )
