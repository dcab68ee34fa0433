"""What `run` would do with each job, and what has changed about each. Nothing here writes."""

import contextlib
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace

from blockpredict.errors import BlockpredictError, RefusedError
from blockpredict.jobs.chain import config_of
from blockpredict.jobs.changes import Change, Changes, find_changes
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.effort import CHECKING, PLANNING, Effort
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.planner import Decision, Planner
from blockpredict.jobs.stored import Stored
from blockpredict.outputs.expected import expected_arrays
from blockpredict.tasks.task import record_of
from blockpredict.volumes.stored import StoredArray


class ChangesOfJobs:
    """Finds what has changed about started jobs, in earlier steps too, whatever `--only` says."""

    def __init__(
        self, jobs: Jobs, effort: Effort = CHECKING, report: Callable[[str], None] = lambda _: None
    ) -> None:
        self._jobs, self._effort, self._report = jobs, effort, report
        self._of_earlier: dict[Job, tuple[bool, str | None]] = {}

    def of(self, job: Job) -> Changes | None:
        """Return None if no run has begun on the job's outputs."""
        changes = self._own(job)
        if changes:
            for earlier in job.earlier:
                is_complete, why_stale = self._state(earlier)
                if not is_complete:
                    cause = f"it reads {earlier.name}, which is not complete: {why_stale}"
                    changes.found.append(Change("earlier step", cause.removesuffix(": None")))
        if job.readers:
            own = (
                c.cause
                for c in (changes.found if changes else ())
                if c.kind not in ("lost", "earlier step")
            )
            above = (self._state(earlier)[1] for earlier in job.earlier)
            why_stale = next(filter(None, (*own, *above)), None)
            self._of_earlier[job] = bool(changes and changes.is_complete), why_stale
        return changes

    def refuse_stale_earlier_steps(self, job: Job, selected: Container[Job]) -> None:
        """Refuse a job that would read a stale output of a step that `--only` has left out."""
        for earlier in job.earlier:
            if earlier not in selected and (why_stale := self._state(earlier)[1]):
                raise RefusedError(
                    f"It reads the output of {earlier.name}, which is out of date: {why_stale}.\n"
                    "Run the earlier steps too, without --only step=..."
                )

    def _state(self, job: Job) -> tuple[bool, str | None]:
        """Return whether a job is complete, and why it or a step before it is stale."""
        if job not in self._of_earlier:
            self.of(job)
        return self._of_earlier[job]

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
    selected, refused = set(jobs.selected), set[Job]()
    others = ChangesOfJobs(jobs, replace(PLANNING, is_lenient=True), report)
    expected: dict[str, StoredArray] = {}
    for job in jobs.selected:
        try:
            if blocked := refused.intersection(job.earlier):
                raise RefusedError(
                    f"It reads the output of {blocked.pop().name}, which is refused."
                )
            others.refuse_stale_earlier_steps(job, selected)
            with contextlib.closing(jobs.sources(job, config_of(jobs, job), expected)) as sources:
                decision = Planner(sources, report).decide(overwrite, jobs.is_many, jobs.reads)
        except BlockpredictError as error:
            refused.add(job)
            yield Planned(job, error=error)
            continue
        if job.readers and not decision.is_complete:
            expected |= expected_arrays(decision.plan)
        yield Planned(job, decision)
