"""A job's state while the scheduler works on it."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from blockpredict.config import Config
from blockpredict.errors import BlockpredictError, IncompleteError, StopRunError
from blockpredict.jobs.changes import find_changes
from blockpredict.jobs.completion_record import write_completion_record
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.effort import CHECKING
from blockpredict.jobs.job import Job
from blockpredict.jobs.planner import Decision
from blockpredict.jobs.preparing import revised, storage_faults, store_searches
from blockpredict.jobs.stored import Stored
from blockpredict.runfolder.folder import RunFolder
from blockpredict.scheduler.progress import Progress
from blockpredict.scheduler.retry_tracker import Batch, RetryTracker
from blockpredict.stages.job_record import JobRecord
from blockpredict.tasks.task import complete_outputs
from blockpredict.volumes.sources import Sources

_MOST_FAILURES_SHOWN = 10


@dataclass(eq=False)
class JobRun:
    """What becomes of a job in one command. It ends with either `progress` or `error`."""

    job: Job
    config: Config  # once the job has started, with the ROI that it covers
    progress: Progress | None = None  # its last, once it is complete
    error: BlockpredictError | None = None


class ActiveJob:
    """A job that is planned, locked and ready for its blocks."""

    def __init__(
        self,
        run: JobRun,
        number: int,
        decision: Decision,
        record: JobRecord,
        sources: Sources,
        locks: contextlib.ExitStack,
    ) -> None:
        self.run, self.number, self.sources, self.locks = run, number, sources, locks
        self.record, self.plan, self.watched = record, record.plan, decision.watched
        self.folder = RunFolder(run.config.run_folder)
        self.retries = RetryTracker(record)
        self._may_be_revised = any(stage.revises_plan for stage in record.stages.values())
        self.started = time.monotonic()

    def next_batch(self) -> Batch | None:
        """Pick the blocks to try next. None if there are none."""
        self._revise()
        return self.retries.next_batch()

    def is_complete(self) -> bool:
        self._revise()
        return self.record.is_complete()

    def _revise(self) -> None:
        """Go on with the plan that a stage has revised, once that stage is complete."""
        stages = self.record.stages.items()
        if self._may_be_revised and not any(
            s.revises_plan and self.record.left(n).any() for n, s in stages
        ):
            self._may_be_revised = False
            with self.stopping_at_write_faults():
                self.record = revised(self.record)
                self.plan = self.record.plan
                self.retries.follow(self.record)

    @contextlib.contextmanager
    def stopping_at_write_faults(self) -> Iterator[None]:
        """Stop this job, and no other, if its run folder can't be written."""
        try:
            with storage_faults():
                yield
        except StopRunError as error:
            self.retries.fatal_error = self.retries.fatal_error or error

    def finish(self, progress: Progress) -> None:
        """Mark the outputs as complete. Raises `IncompleteError` if any block is not stored."""
        if self.retries.fatal_error:
            raise self.retries.fatal_error
        if progress.left:
            raise IncompleteError(self._explain(progress))
        if progress.computed and not all(volume.is_as_listed() for volume in self.watched):
            self._refuse_edits()
        with storage_faults():
            complete_outputs(self.plan)
        write_completion_record(self.plan)

    def _refuse_edits(self) -> None:
        """Raise if an input was edited during the run, under a block that was done by then."""
        self.sources.close()  # they may hold voxels from before the edit
        stored, drafts = Stored.read(self.run.config), Drafts(self.sources)
        changes = find_changes(stored, self.plan, drafts, CHECKING)
        if changes.found:
            raise IncompleteError(str(changes.refusal(changes.found)))
        if changes.unchecked:
            raise IncompleteError(f"An input changed during the run. {changes.unchecked[0]}")
        with storage_faults():
            store_searches(changes, self.record)

    def _explain(self, progress: Progress) -> str:
        failures = progress.failures
        lines = [f"{len(failures)} block(s) failed, and {progress.left} are left to do:"]
        lines += [f"  {each.block}: {each.cause}" for each in failures[:_MOST_FAILURES_SHOWN]]
        if len(failures) > _MOST_FAILURES_SHOWN:
            lines.append("  and more, which `blockpredict status --json` lists")
        logs = self.folder.session_folder().logs
        return "\n".join([*lines, f"The same command does only these. Logs are in {logs}"])
