"""How far a live or stopped run is, and what has changed since. Nothing here writes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.errors import BlockpredictError, RefusedError
from blockpredict.jobs import migrations
from blockpredict.jobs.chain import config_of
from blockpredict.jobs.changes import Change, Changes
from blockpredict.jobs.completion_cache import Completion, CompletionCache
from blockpredict.jobs.effort import GLANCING
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.outlook import ChangesOfJobs
from blockpredict.runfolder.folder import RunFolder, Session
from blockpredict.scheduler.progress import Failure, Progress

# A cell of the map that stands for several blocks shows the last of these that any of them is.
STATES = ("masked", "done", "waiting", "in progress", "failed")
_NO_REPORT = Progress(total=0, done=0, masked=0)
_REPORTED = {"workers", "pending_jobs", "voxels_per_second", "seconds_left", "worker_seconds"}


@dataclass(frozen=True)
class StageStatus:
    """The blocks of one stage. Lost ones, and those made from them, are not done."""

    name: str
    title: str
    level: int | None
    is_main: bool
    total: int
    done: int
    masked: int

    @property
    def left(self) -> int:
        return self.total - self.masked - self.done

    @property
    def counts(self) -> dict[str, int]:
        return {"total": self.total, "done": self.done, "masked": self.masked}


@dataclass(frozen=True)
class Status:
    """A job's blocks by state, with its scheduler's last report."""

    stages: Sequence[StageStatus] = ()  # none if no run has begun on its outputs
    is_complete: bool = False
    is_stale: bool = False
    changes: Sequence[Change] = ()
    unchecked: Sequence[str] = ()
    session: Session | None = None  # if it is live
    report: Progress = _NO_REPORT
    failures: Sequence[Failure] = ()
    # For each block of the main stage an index of `STATES`, with time after time along z.
    states: NDArray[np.uint8] | None = None
    error: BlockpredictError | None = None  # why it can't be read

    def as_json(self) -> dict[str, Any]:
        """Return the fields of `status --json`.

        - `started`, `running`, `complete`: `started` is false, and the counts are 0, before a run
          and after its output was deleted.
        - `stale`: whether stored blocks are of other settings or inputs than the present ones. Such
          a job is not `complete`.
        - `changes`, `unchecked`: a text for each change or loss, and for what could not be
          compared, such as an input that is gone.
        - `total`, `done`, `masked`: blocks of the finest level, or of a segmentation's first stage.
          Lost blocks, and those made from them, are not done.
        - `levels`, `stages`: the same three counts for each level of the pyramid, and for each
          stage with its `name`.
        - `failed`, `failures`: how many blocks failed, and each one's `stage`, `level`, `index`,
          `block` and `cause`.
        - `in_progress`, `workers`: blocks held now, and each live worker's `name`, `host`,
          `device`, `done` and `holding`.
        - `pending_jobs`: queued cluster jobs, counted by the cluster's reason.
        - `voxels_per_second`, `seconds_left`: by the recent speed, or null.
        - `worker_seconds`: time in `start-up`, `read`, `compute`, `write` and `idle`, summed over
          the workers of the latest `run`.
        """
        none = dict.fromkeys(("total", "done", "masked"), 0)
        levels = {stage.name: stage.level for stage in self.stages}
        return {
            "started": bool(self.stages),
            "running": self.session is not None,
            "complete": self.is_complete,
            "stale": self.is_stale,
            "changes": [change.cause for change in self.changes],
            "unchecked": list(self.unchecked),
            **next((stage.counts for stage in self.stages if stage.is_main), none),
            "failed": len(self.failures),
            "in_progress": sum(len(worker.holding) for worker in self.report.workers),
            "levels": [stage.counts for stage in self.stages if stage.level is not None],
            "stages": [{"name": stage.name, **stage.counts} for stage in self.stages],
            "failures": [{"level": levels[f.stage], **f.model_dump()} for f in self.failures],
            **self.report.model_dump(include=_REPORTED),
            **({"error": str(self.error)} if self.error else {}),
        }


def remedy(changes: Sequence[Change]) -> str:
    """Say what brings a job with these changes up to date."""
    refused = {change.kind for change in changes if not change.is_accepted}
    if "no blocks" in refused:
        return "Undo the change, or replace the output with `run --overwrite`."
    if "settings" in refused:
        return "Restore the settings, or replace the output with `run --overwrite`."
    if "earlier step" in refused:
        return "Bring the earlier step up to date, then `run` this one."
    if refused:
        return "`run --redo changed` does those blocks again. Or restore the files."
    return "`run` does those blocks again."


def read_statuses(
    jobs: Jobs, report: Callable[[str], None] = lambda _: None
) -> Iterator[tuple[Job, Status]]:
    """Yield the status of each selected job. `report` is told the progress of a long search."""
    search, complete = ChangesOfJobs(jobs, GLANCING, report), set[Job]()
    for job in jobs.selected:
        # The cache has no map, and does not know whether an earlier step is stale.
        may_skip = len(jobs.selected) > 1 and complete.issuperset(job.earlier)
        try:
            if may_skip and (known := _remembered(jobs, job)):
                stages = [
                    StageStatus(title=stage.name, done=stage.total - stage.masked, **dict(stage))
                    for stage in known.stages
                ]
                status = Status(stages, is_complete=True)
            else:
                status = _status_of(changes) if (changes := search.of(job)) else Status()
        except BlockpredictError as error:
            status = Status(error=error)
        if status.is_complete:
            complete.add(job)
        yield job, status


def _remembered(jobs: Jobs, job: Job) -> Completion | None:
    if not RunFolder(job.config.run_folder).plan_file.exists():
        return None  # spares working out a chain's ROI
    try:
        return CompletionCache().look_up(config_of(jobs, job))
    except RefusedError:  # the search will say why
        return None


def _status_of(changes: Changes) -> Status:
    record, folder = changes.record, RunFolder(changes.plan.config.run_folder)
    main, session = record.main.name, folder.live_session()
    report = migrations.read_progress(changes.plan, Progress) or _NO_REPORT
    if session is None:
        report = report.model_copy(update={"workers": (), "pending_jobs": {}, "seconds_left": None})
    lost = record.with_dependents(*(c.blocks or {} for c in changes.found if c.kind == "lost"))
    done = {name: record.done(name) & ~lost[name] for name in record.stages}
    failures = [f for f in report.failures if f.stage in done and not done[f.stage][f.index]]
    states = np.full(len(done[main]), STATES.index("waiting"), np.uint8)
    held = [index for worker in report.workers for index in worker.holding]
    states[[index for index in held if index < len(states)]] = STATES.index("in progress")
    states[[f.index for f in failures if f.stage == main]] = STATES.index("failed")
    states[done[main]] = STATES.index("done")
    states[record.masked(main)] = STATES.index("masked")
    stages = [
        StageStatus(
            name,
            stage.title,
            stage.level,
            name == main,
            total=len(stage.blocks),
            done=int(done[name].sum()),
            masked=int(record.masked(name).sum()),
        )
        for name, stage in record.stages.items()
    ]
    return Status(
        stages,
        changes.is_complete,
        changes.is_stale,
        changes.found,
        changes.unchecked,
        session,
        report,
        failures,
        states.reshape(-1, *record.main.blocks.counts[1:]),
    )
