"""How far a live or stopped run is. Nothing here writes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.config import Config
from blockpredict.planning.stored import Stored
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.folder import RunFolder, Session, read_record
from blockpredict.scheduler.progress import Failure, Progress
from blockpredict.stages.marks import Marks

# A cell of the map that stands for several blocks shows the last of these that any of them is.
STATES = ("masked", "done", "waiting", "in progress", "failed")


@dataclass(frozen=True)
class Status:
    plan: Plan
    session: Session | None  # if it is live
    report: Progress  # the scheduler's last
    failures: list[Failure]
    states: NDArray[np.uint8]  # of each block of level 0, as an index of STATES
    levels: list[dict[str, int]]

    @property
    def complete(self) -> bool:
        return all(level["done"] + level["masked"] == level["total"] for level in self.levels)


def read_status(config: Config) -> Status | None:
    """None if no run has begun on these outputs."""
    stored, folder = Stored.read(config), RunFolder(config.run_folder)
    plan = stored.surviving_plan(config)
    if plan is None:
        return None
    marks, session = Marks(folder, plan), folder.live_session()
    report = read_record(folder.progress_file, Progress) or Progress(total=0, done=0, masked=0)
    if session is None:
        idle: dict[str, Any] = {"workers": (), "pending_jobs": {}, "seconds_left": None}
        report = report.model_copy(update=idle)
    lost = {level for _, level in stored.lost_arrays(plan, config)}
    done = [marks.done(level) & (not lost & {0, level}) for level in marks.levels]
    failures = [failure for failure in report.failures if not done[failure.level][failure.index]]
    states = np.full(len(done[0]), STATES.index("waiting"), np.uint8)
    held = [index for worker in report.workers for index in worker.holding]
    states[[index for index in held if index < len(states)]] = STATES.index("in progress")
    states[[f.index for f in failures if f.level == 0]] = STATES.index("failed")
    states[done[0]] = STATES.index("done")
    states[marks.masked(0)] = STATES.index("masked")
    levels = [
        {"total": len(flags), "done": int(flags.sum()), "masked": int(marks.masked(level).sum())}
        for level, flags in enumerate(done)
    ]
    return Status(plan, session, report, failures, states.reshape(plan.grid().counts), levels)


def status_as_json(status: Status | None) -> dict[str, Any]:
    """The counts at the top are those of level 0."""
    report = status.report if status else Progress(total=0, done=0, masked=0)
    shown = {"workers", "pending_jobs", "voxels_per_second", "seconds_left", "worker_seconds"}
    return {
        "started": status is not None,
        "running": bool(status and status.session),
        "complete": bool(status and status.complete),
        **(status.levels[0] if status else dict.fromkeys(("total", "done", "masked"), 0)),
        "failed": len(status.failures) if status else 0,
        "in_progress": sum(len(worker.holding) for worker in report.workers),
        "levels": status.levels if status else [],
        "failures": [failure.model_dump() for failure in status.failures] if status else [],
        **report.model_dump(include=shown),
    }


def shrunk(states: NDArray[np.uint8], most: tuple[int, int, int]) -> NDArray[np.uint8]:
    for axis, cells in enumerate(most):
        starts = np.unique(np.arange(cells) * states.shape[axis] // cells)
        states = np.maximum.reduceat(states, starts, axis)
    return states
