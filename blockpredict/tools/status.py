"""How far a live or stopped run is. Nothing here writes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.config import Config
from blockpredict.jobs.stored import Stored
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder, Session
from blockpredict.scheduler.progress import Failure, Progress
from blockpredict.stages.marks import Marks
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import Stage
from blockpredict.storage.records import read_record

# A cell of the map that stands for several blocks shows the last of these that any of them is.
STATES = ("masked", "done", "waiting", "in progress", "failed")


@dataclass(frozen=True)
class Status:
    """A job's blocks by state, with its scheduler's last report."""

    plan: Plan
    session: Session | None  # if it is live
    report: Progress  # the scheduler's last
    failures: list[Failure]
    states: NDArray[
        np.uint8
    ]  # of each block of the first stage, time after time along z, as an index of STATES
    stages: list[Stage]
    counts: list[dict[str, int]]  # for each stage: total, done and masked
    is_finished: bool  # whether the outputs say so; a run can be stopped after its last block

    @property
    def complete(self) -> bool:
        is_stored = all(each["done"] + each["masked"] == each["total"] for each in self.counts)
        return is_stored and self.is_finished


def read_status(config: Config) -> Status | None:
    """Return None if no run has begun on these outputs."""
    stored, folder = Stored.read(config), RunFolder(config.run_folder)
    plan = stored.surviving_plan(config)
    if plan is None:
        return None
    marks, session = Marks(folder, plan), folder.live_session()
    report = read_record(folder.progress_file, Progress) or Progress(total=0, done=0, masked=0)
    if session is None:
        idle: dict[str, Any] = {"workers": (), "pending_jobs": {}, "seconds_left": None}
        report = report.model_copy(update=idle)
    lost = {array.stage.number for array in stored.lost_arrays(plan, config)}
    lost |= {stage.number for stage in marks.lost_stages()}
    done = [marks.done(s.number) & (not lost & {0, s.number}) for s in marks.stages]
    failures = [failure for failure in report.failures if not done[failure.stage][failure.index]]
    states = np.full(len(done[0]), STATES.index("waiting"), np.uint8)
    held = [index for worker in report.workers for index in worker.holding]
    states[[index for index in held if index < len(states)]] = STATES.index("in progress")
    states[[f.index for f in failures if f.stage == 0]] = STATES.index("failed")
    states[done[0]] = STATES.index("done")
    states[marks.masked(0)] = STATES.index("masked")
    counts = [
        {"total": len(flags), "done": int(flags.sum()), "masked": int(marks.masked(stage).sum())}
        for stage, flags in enumerate(done)
    ]
    return Status(
        plan,
        session,
        report,
        failures,
        states.reshape(-1, *marks.stages[0].grid.counts[1:]),
        marks.stages,
        counts,
        stored.is_finished,
    )


def status_as_json(status: Status | None) -> dict[str, Any]:
    """Return the fields of `status --json`. The counts at the top are of the first stage."""
    report = status.report if status else Progress(total=0, done=0, masked=0)
    stages = list(zip(status.stages, status.counts, strict=True)) if status else []
    shown = {"workers", "pending_jobs", "voxels_per_second", "seconds_left", "worker_seconds"}
    return {
        "started": status is not None,
        "running": bool(status and status.session),
        "complete": bool(status and status.complete),
        **(status.counts[0] if status else dict.fromkeys(("total", "done", "masked"), 0)),
        "failed": len(status.failures) if status else 0,
        "in_progress": sum(len(worker.holding) for worker in report.workers),
        "levels": [counts for stage, counts in stages if isinstance(stage, OutputStage)],
        "stages": [{"name": stage.name, **counts} for stage, counts in stages],
        "failures": [_failure_as_json(f, status) for f in status.failures] if status else [],
        **report.model_dump(include=shown),
    }


def _failure_as_json(failure: Failure, status: Status) -> dict[str, Any]:
    stage = status.stages[failure.stage]
    level = stage.level if isinstance(stage, OutputStage) else None
    return {"level": level, **failure.model_dump(), "stage": stage.name}


def shrunk(states: NDArray[np.uint8], most: tuple[int, int, int]) -> NDArray[np.uint8]:
    """Return a map of at most so many cells."""
    for axis, cells in enumerate(most):
        starts = np.unique(np.arange(cells) * states.shape[axis] // cells)
        states = np.maximum.reduceat(states, starts, axis)
    return states
