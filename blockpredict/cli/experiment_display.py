"""`plan`, `status`, `run` and `verify` for a config of many jobs: one short table, and totals."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from blockpredict.cli.plan_display import plan_rows
from blockpredict.cli.run_display import RunDisplay
from blockpredict.cli.status_display import pace, status_rows, time_shares
from blockpredict.cli.terminal import say, say_json, say_rows, say_table
from blockpredict.config.quantities import format_amount, format_duration
from blockpredict.errors import BlockpredictError
from blockpredict.jobs.combinations import STEP
from blockpredict.jobs.expanding import Entry, Experiment
from blockpredict.jobs.job import Job
from blockpredict.jobs.planner import Decision
from blockpredict.jobs.redo import Redo
from blockpredict.plans import Plan
from blockpredict.scheduler.progress import Progress
from blockpredict.scheduler.running import (
    EntryJob,
    Workbench,
    plan_experiment,
    raise_for_failures,
    run_experiment,
)
from blockpredict.tools.experiment_status import job_statuses
from blockpredict.tools.status import read_status
from blockpredict.tools.summary import PlanSummary, job_warnings, summarize

_MOST_ROWS = 20  # with more jobs, a row is a step
_MOST_REMARKS = 8


def show_plans(experiment: Experiment, as_json: bool, overwrite: bool) -> None:
    """Show what `run` would do. Raises if a job would be refused."""
    plans: list[tuple[Entry, PlanSummary | None, BlockpredictError | None]] = []
    with contextlib.redirect_stdout(sys.stderr):  # a model's own code may print
        for each in plan_experiment(experiment, overwrite, lambda text: say(text, stderr=True)):
            plans.append(
                (each.entry, summarize(each.decision) if each.decision else None, each.error)
            )
    if as_json:
        jobs = [
            {"values": entry.values}
            | (plan.model_dump(mode="json") if plan else {"error": str(error)})
            for entry, plan, error in plans
        ]
        say_json({"jobs": jobs})
    elif len(plans) == 1 and plans[0][1]:
        say_rows([("Job", plans[0][0].name), *plan_rows(plans[0][1], in_full=True)])
    else:
        _show_plan_table([(entry, plan) for entry, plan, _ in plans if plan])
    raise_for_failures([(entry, error) for entry, _, error in plans])


def _show_plan_table(plans: Sequence[tuple[Entry, PlanSummary]]) -> None:
    def row(group: Sequence[PlanSummary]) -> list[str]:
        return [
            _shared(f"{list(plan.output.shape)} {plan.output.dtype}" for plan in group),
            _shared(str(list(plan.context)) for plan in group),
            _shared("yes" if plan.exact else "no" for plan in group),
            _shared(f"{plan.jobs} {plan.launcher}, {plan.device}" for plan in group),
            f"{sum(plan.blocks - plan.masked for plan in group):,}",
            f"{sum(plan.done for plan in group):,}",
            format_amount(sum(output.bytes for plan in group for output in plan.outputs), "B"),
        ]

    if not plans:
        return
    rows = [[name, *row(group)] for name, group in _grouped(plans)]
    total = [f"{len(plans):,} job(s)", "", "", "", "", *row([plan for _, plan in plans])[4:]]
    header = ["Job", "Output", "Context", "Exact", "Workers", "Blocks", "Done", "Size"]
    say_table([header, *rows], total)
    for label, field in (("Inexact", "why_inexact"), ("Note", "notes"), ("Warning", "warnings")):
        _say_remarks(label, [(e, text) for e, plan in plans for text in getattr(plan, field)])
    say("For one job in full, choose it with --only NAME=VALUE.")


def show_statuses(experiment: Experiment, as_json: bool) -> None:
    statuses = list(job_statuses(experiment))
    if as_json:
        say_json({"jobs": [{"values": entry.values, **fields} for entry, fields in statuses]})
        return
    (first, fields), *others = statuses
    if not (others or fields.get("stale") or "error" in fields) and (
        found := read_status(first.config)
    ):
        say_rows([("Job", first.name), *status_rows(found)])
        return

    def row(group: Sequence[dict[str, Any]]) -> list[str]:
        states = Counter(map(_state, group))
        stages = [stage for fields in group for stage in fields["stages"]]
        return [
            ", ".join(s if len(group) == 1 else f"{n:,} {s}" for s, n in states.items()),
            f"{sum(stage['done'] for stage in stages):,}",
            f"{sum(stage['total'] - stage['masked'] for stage in stages):,}",
            f"{sum(fields['failed'] for fields in group):,}",
        ]

    rows = [[name, *row(group)] for name, group in _grouped(statuses)]
    total = [f"{len(statuses):,} job(s)", *row([fields for _, fields in statuses])]
    say_table([["Job", "State", "Done", "Blocks", "Failed"], *rows], total)
    causes = [(e, f"{f['block']}: {f['cause']}") for e, each in statuses for f in each["failures"]]
    _say_remarks("Failed", causes + [(e, each["error"]) for e, each in statuses if "error" in each])


def _state(fields: dict[str, Any]) -> str:
    for state in ("error", "complete", "running", "stale", "failed"):
        if fields.get(state):
            return "unreadable" if state == "error" else state
    return "stopped" if fields["started"] else "not started"


class JobsDisplay(RunDisplay):
    """Shows a run of many jobs as one bar, with each kind of warning once."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count, self._settled = count, 0
        self._warnings: set[str] = set()
        self._active = 0
        self.last: Progress | None = None

    @property
    def _is_all_planned(self) -> bool:
        return self._settled + self._active >= self._count

    def planned(self, decision: Decision) -> None:
        self._active += 1
        for warning in job_warnings(decision.plan):
            if warning not in self._warnings and len(self._warnings) < _MOST_REMARKS:
                self._warnings.add(warning)
                self.noted(f"{decision.plan.outputs[0].path}: {warning}")

    def progressed(self, progress: Progress) -> None:
        self.last = progress
        jobs = f"{self._settled:,} of {self._count:,} jobs"
        # The blocks of jobs that are not planned yet are unknown, and so is the time left.
        known = progress.model_copy(update={} if self._is_all_planned else {"seconds_left": None})
        self.show_bar(progress, f"{jobs}, {pace(known)}")

    def ended(self, plan: Plan, progress: Progress) -> None:
        self._active -= 1
        if any(progress.clipped) and len(self._warnings) < _MOST_REMARKS:
            self._warnings.add(plan.run_id)
            self.noted(
                f"{sum(progress.clipped):,} values of {plan.outputs[0].path} were clipped. "
                "Check model.activation and output.range."
            )

    def settled(self, job: Job) -> None:
        self._settled += 1


def show_run(experiment: Experiment, serial: bool, overwrite: bool, redo: Redo) -> list[EntryJob]:
    """Run with a progress bar and a summary. Raises if a job is not complete."""
    display = JobsDisplay(len(experiment.entries))
    try:
        jobs = run_experiment(experiment, display, serial, overwrite, redo)
    finally:
        display.stop_bar()
    complete = [job.progress for job in jobs if job.progress]
    if complete:
        computed = sum(progress.computed for progress in complete)
        before = sum(not progress.computed for progress in complete)
        text = (
            f"{len(complete):,} of {len(jobs):,} job(s), {before:,} of them already; "
            f"{computed:,} block(s) computed in {format_duration(display.seconds)}"
        )
        rows = [("Complete" if len(complete) == len(jobs) else "Done", text)]
        with contextlib.suppress(OSError):
            say_rows(rows + ([("Time", time_shares(display.last))] if display.last else []))
    raise_for_failures([(job.entry, job.error) for job in jobs])
    return jobs


def show_verifications(
    experiment: Experiment, sample: int, every_block: bool, repair: bool
) -> bool:
    """Verify each job, and show only those that are not whole. Returns whether all are."""
    from blockpredict.cli.verify_display import verify_job

    bench, faulty = Workbench(experiment), 0
    statuses = dict(job_statuses(experiment))
    for entry in experiment.entries:
        rows: list[tuple[str, str]] = []
        try:
            config = bench.config_of(entry)
            with contextlib.closing(bench.sources(config)) as sources:
                is_whole, verdict = verify_job(
                    config, sources, sample, every_block, repair, rows.extend
                )
            rows += [] if is_whole else [("Result", verdict)]
        except BlockpredictError as error:
            is_whole, rows = False, [("Failed", str(error))]
        if is_whole and statuses[entry].get("stale"):
            is_whole, rows = False, [("Failed", "It is stale: a job that it reads has changed.")]
        if not is_whole or any(label == "Warning" for label, _ in rows):
            say_rows([("Job", entry.name), *(row for row in rows if row[0] != "Checked")])
        faulty += not is_whole
    count = len(experiment.entries)
    say(f"{count - faulty:,} of {count:,} job(s) are complete, with no damage found.")
    return not faulty


def show_tunings(experiment: Experiment, with_compile: bool) -> None:
    """Tune the first job of each step, since its jobs mostly differ in weights and volumes."""
    from blockpredict.cli.tune_display import show_tuning

    bench = Workbench(experiment)
    statuses = {entry: fields["complete"] for entry, fields in job_statuses(experiment)}
    with_model = [entry for entry in experiment.entries if not entry.config.segment]
    firsts = {e.values.get(STEP): e for e in reversed(with_model or experiment.entries)}
    for entry in reversed(firsts.values()):
        say_rows([("Job", entry.name)])
        if all(statuses.get(source, True) for source in entry.sources):
            show_tuning(bench.config_of(entry), with_compile)
        else:
            say("Its input is not written yet. Run the steps before it, and tune again.")


def _grouped(items: Sequence[tuple[Entry, Any]]) -> list[tuple[str, list[Any]]]:
    """Return a group for each job, or for each step if the jobs are too many."""
    if len(items) <= _MOST_ROWS:
        return [(entry.name, [item]) for entry, item in items]
    steps: dict[str, list[Any]] = {}
    for entry, item in items:
        steps.setdefault(entry.values.get(STEP, "all"), []).append(item)
    return [(f"{step} ({len(group):,} jobs)", group) for step, group in steps.items()]


def _shared(texts: Iterable[str]) -> str:
    distinct = set(texts)
    return distinct.pop() if len(distinct) == 1 else "varies"


def _say_remarks(label: str, remarks: Sequence[tuple[Entry, str]]) -> None:
    """Show each distinct text once, with the first job that has it."""
    jobs: dict[str, list[Entry]] = {}
    for entry, text in remarks:
        jobs.setdefault(text, []).append(entry)
    for text, entries in list(jobs.items())[:_MOST_REMARKS]:
        others = f" and {len(entries) - 1:,} more" if len(entries) > 1 else ""
        say_rows([(label, f"{entries[0].name}{others}: {text}")])
    if len(jobs) > _MOST_REMARKS:
        say_rows([(label, f"and {len(jobs) - _MOST_REMARKS:,} more, which --json lists")])
