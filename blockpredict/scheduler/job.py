"""A job: what the user asks for, and its state while the scheduler works on it."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from blockpredict.config import Config
from blockpredict.errors import BlockpredictError, IncompleteError
from blockpredict.jobs.preparing import storage_faults
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.jobs.sparing import NO_READS
from blockpredict.outputs.lifecycle import set_complete
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.scheduler.ledger import Ledger
from blockpredict.scheduler.progress import Progress
from blockpredict.stages.marks import Marks
from blockpredict.volumes.sources import Sources

_MOST_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class Outcome:
    """A complete job's plan, and its last progress."""

    plan: Plan
    progress: Progress


class Job:
    """One set of outputs to make. The scheduler sets either `progress` or `error`."""

    keeps_finished = False  # True: `--overwrite` replaces it only if something has changed
    other_reads = NO_READS  # what the other jobs of its config read

    def __init__(
        self, config: Config, sources: Sources, after: Sequence["Job"] = (), redo: Redo = NO_REDO
    ) -> None:
        """`after` has the jobs whose outputs it reads."""
        self.config, self.sources, self.after, self.redo = config, sources, after, redo
        self.progress: Progress | None = None  # its last, once it is complete
        self.outcome: Outcome | None = None
        self.error: BlockpredictError | None = None

    def get_ready(self) -> None:
        """Called before planning. It may change the config, or find that the job is complete."""

    def complete(self, active: "ActiveJob", progress: Progress) -> None:
        """Called once the outputs are complete, while the locks are still held."""
        self.progress, self.outcome = progress, Outcome(active.plan, progress)


class ActiveJob:
    """A job that is planned, locked and ready for its blocks."""

    def __init__(self, job: Job, number: int, plan: Plan, locks: contextlib.ExitStack) -> None:
        self.job, self.number, self.plan, self.locks = job, number, plan, locks
        self.folder = RunFolder(job.config.run_folder)
        self.marks = Marks(self.folder, plan)
        self.ledger = Ledger(plan, self.marks)
        self.started = time.monotonic()

    def finish(self, progress: Progress) -> None:
        """Mark the outputs as complete. Raises `IncompleteError` if any block is not stored."""
        if self.ledger.fatal_error:
            raise self.ledger.fatal_error
        if progress.left:
            raise IncompleteError(self._explain(progress))
        with storage_faults():
            for output in self.plan.outputs:
                set_complete(output, True)
        self.job.complete(self, progress)

    def _explain(self, progress: Progress) -> str:
        failures = progress.failures
        lines = [f"{len(failures)} block(s) failed, and {progress.left} are left to do:"]
        lines += [f"  {each.block}: {each.cause}" for each in failures[:_MOST_FAILURES_SHOWN]]
        if len(failures) > _MOST_FAILURES_SHOWN:
            lines.append("  and more, which `blockpredict status --json` lists")
        logs = self.folder.home().logs
        return "\n".join([*lines, f"The same command does only these. Logs are in {logs}"])
