"""A run as it goes: its plan, a progress bar or plain lines, and a summary."""

import contextlib
import time

import rich.progress

from blockpredict.cli.plan_display import plan_rows
from blockpredict.cli.status_display import pace, time_shares
from blockpredict.cli.terminal import console, say, say_rows
from blockpredict.config.export_paths import export_path
from blockpredict.config.quantities import format_amount, format_duration, format_list
from blockpredict.jobs.planner import Decision
from blockpredict.plans import Plan
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.progress import Progress
from blockpredict.tools.summary import summarize

_LINE_SECONDS = (5.0, 300.0)  # between plain lines, at first and later


class RunDisplay(Observer):
    """Shows a run. It ignores a terminal that has gone, so that the run can end its workers."""

    def __init__(self, serial: bool = False) -> None:
        self._console, self._serial = console(), serial
        self._bar: rich.progress.Progress | None = None
        self._start, self._line_at = time.monotonic(), 0.0
        self._was_complete = False

    def planned(self, decision: Decision) -> None:
        summary = summarize(decision)
        self._was_complete = summary.complete
        for label, text in () if summary.complete else plan_rows(summary, in_full=False):
            say_rows([(label, "this process" if self._serial and label == "Workers" else text)])

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def progressed(self, progress: Progress) -> None:
        self.show_bar(progress, pace(progress))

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

    def ended(self, plan: Plan, progress: Progress) -> None:
        self.stop_bar()
        with contextlib.suppress(OSError):
            if self._was_complete:
                paths = (export_path(output.path) or output.path for output in plan.outputs)
                say(f"The run is already complete: {', '.join(paths)}")
            else:
                say_rows(_summary(plan, progress))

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


def _summary(plan: Plan, progress: Progress) -> list[tuple[str, str]]:
    text = f"{progress.computed:,} block(s) computed in {format_duration(progress.elapsed)}"
    if progress.voxels:
        text += f", {format_amount(progress.voxels / progress.elapsed, 'voxel/s')}"
    total = progress.total - progress.masked
    state = "Stopped" if progress.left or progress.is_stopped else "Complete"
    rows = [(state, f"{text}; {progress.done:,} of {total:,} done")]
    if progress.computed:
        rows.append(("Time", time_shares(progress)))
    for output, clipped in zip(plan.outputs, progress.clipped, strict=True):
        if clipped and output.range:
            share = clipped / (progress.voxels * len(output.channels))
            rows.append(
                (
                    "Warning",
                    f"{clipped:,} values ({share:.1%}) of {output.path} were clipped to "
                    f"{format_list(output.range)}. Check model.activation and output.range.",
                )
            )
    return rows
