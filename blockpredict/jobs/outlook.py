"""What `run` would do with each job, and what has changed about each. Nothing here writes."""

import contextlib
import itertools
import shlex
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

from blockpredict.errors import BlockpredictError, RefusedError
from blockpredict.jobs.chain import check_readers_of_time_lapse, config_of
from blockpredict.jobs.changes import Change, Changes, find_changes
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.effort import CHECKING, PLANNING, Effort
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.planner import Decision, Planner
from blockpredict.jobs.stored import Stored
from blockpredict.outputs.expected import expected_arrays
from blockpredict.tasks.task import record_of
from blockpredict.volumes.stored import StoredArray


@dataclass(frozen=True)
class _Supply:
    """Whether later steps can rely on a job's outputs."""

    is_complete: bool
    why_stale: str | None  # of its own, or of a step before it


class ChangesOfJobs:
    """Finds what has changed about started jobs, in earlier steps too, whatever `--only` says."""

    def __init__(
        self, jobs: Jobs, effort: Effort = CHECKING, report: Callable[[str], None] = lambda _: None
    ) -> None:
        self._jobs, self._effort, self._report = jobs, effort, report
        self._supplies: dict[Job, _Supply] = {}

    def of(self, job: Job) -> Changes | None:
        """Return None if no run has begun on the job's outputs."""
        changes = self._own(job)
        if job.readers:
            self._supplies[job] = self._supply_given(job, changes)
        if changes:
            faults = filter(None, map(self._fault, job.earlier))
            changes.found += [Change("earlier step", f"it reads {fault}") for fault in faults]
        return changes

    def check_left_out(
        self, job: Job, selected: Container[Job], may_be_unfinished: bool = False
    ) -> None:
        """Refuse a job that can't rely on an earlier step that `--only` has left out."""
        for earlier in (each for each in job.earlier if each not in selected):
            fault = self._fault(earlier)
            if fault and (self._supply(earlier).why_stale or not may_be_unfinished):
                raise RefusedError(f"It reads {fault}.\n{_run_first(earlier)}")

    def is_complete(self, earlier: Job) -> bool:
        return self._supply(earlier).is_complete

    def _fault(self, earlier: Job) -> str | None:
        supply, name = self._supply(earlier), f"the output of {earlier.name}"
        if supply.why_stale:
            return f"{name}, which is out of date: {supply.why_stale}"
        return None if supply.is_complete else f"{name}, which is not complete"

    def _supply(self, job: Job) -> _Supply:
        if job not in self._supplies:
            self._supplies[job] = self._supply_given(job, self._own(job))
        return self._supplies[job]

    def _supply_given(self, job: Job, own: Changes | None) -> _Supply:
        if own is None:  # its outputs may be there, though its run folder is gone
            outputs = Stored.read(job.config).outputs
            return _Supply(all(found.record.get("complete") for found in outputs), None)
        # What was made from an output that is since deleted or damaged is still right.
        causes = (change.cause for change in own.found if change.kind != "lost")
        above = list(map(self._supply, job.earlier))
        whys = itertools.chain(causes, (supply.why_stale for supply in above))
        is_complete = own.is_complete and all(supply.is_complete for supply in above)
        return _Supply(is_complete, next(filter(None, whys), None))

    def _own(self, job: Job) -> Changes | None:
        stored = Stored.read(job.config)
        if (plan := stored.surviving_plan(job.config)) is None:
            return None
        try:
            config = config_of(self._jobs, job)
        except RefusedError as error:
            unchecked = [f"It can't be checked for changes: {error}"]
            return Changes(record_of(plan), stored.is_finished, unchecked=unchecked)
        with contextlib.closing(self._jobs.sources(job, config)) as sources:
            return find_changes(stored, plan, Drafts(sources, self._report), self._effort)


@dataclass(frozen=True)
class Planned:
    """What `run` would do with one job, or why it would be refused."""

    job: Job
    decision: Decision | None = None
    error: BlockpredictError | None = None


def plan_jobs(
    jobs: Jobs, overwrite: bool, report: Callable[[str], None] = lambda _: None
) -> Iterator[Planned]:
    """Plan each job, from the outputs of earlier ones as they will be."""
    outlook = _Outlook(jobs, overwrite, report)
    return map(outlook.planned, jobs.selected)


class _Outlook:
    """Plans jobs in order. An unfinished step that `--only` has left out is planned unseen."""

    def __init__(self, jobs: Jobs, overwrite: bool, report: Callable[[str], None]) -> None:
        self._jobs, self._overwrite, self._report = jobs, overwrite, report
        self._selected = set(jobs.selected)
        self._left_out = ChangesOfJobs(jobs, replace(PLANNING, is_lenient=True), report)
        self._errors: dict[Job, BlockpredictError | None] = {}
        self._expected: dict[str, StoredArray] = {}

    def planned(self, job: Job) -> Planned:
        try:
            decision = self._decide(job)
        except BlockpredictError as error:
            self._errors[job] = error
            return Planned(job, error=error)
        self._errors[job] = None
        if job.readers and not decision.is_complete:
            self._expected |= expected_arrays(decision.plan)
        return Planned(job, decision)

    def _decide(self, job: Job) -> Decision:
        jobs, selected = self._jobs, self._selected
        self._left_out.check_left_out(job, selected, may_be_unfinished=True)
        awaited = [e for e in job.earlier if not (e in selected or self._left_out.is_complete(e))]
        for earlier in job.earlier:
            if earlier not in self._errors and (earlier in awaited or earlier in selected):
                self.planned(earlier)
            if error := self._errors.get(earlier):
                unseen = "." if earlier in selected else f": {error}"
                raise RefusedError(
                    f"It reads the output of {earlier.name}, which is refused{unseen}"
                )
        with contextlib.closing(jobs.sources(job, config_of(jobs, job), self._expected)) as sources:
            overwrite = self._overwrite and job in selected
            decision = Planner(sources, self._report).decide(overwrite, jobs.is_many, jobs.reads)
        if not decision.is_complete:
            check_readers_of_time_lapse(jobs, job, selected)
        notes = [f"It reads {e.name}, which is not complete. {_run_first(e)}" for e in awaited]
        return replace(decision, notes=[*decision.notes, *notes])


def _run_first(job: Job) -> str:
    only = " ".join(
        f"--only {shlex.quote(f'{name}={value}')}" for name, value in job.values.items()
    )
    return f"Run that first, with {only}, or run all steps."
