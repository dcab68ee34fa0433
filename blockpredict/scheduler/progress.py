"""How far a job is: counts from its done marks, and the rest from its scheduler."""

import time

import numpy as np
from pydantic import AliasChoices, Field

from blockpredict.scheduler.ledger import Ledger
from blockpredict.stages.marks import Marks
from blockpredict.storage.records import Record


class Failure(Record):
    """A block that has used up its retries."""

    stage: int = Field(validation_alias=AliasChoices("stage", "level"))  # the latter in version 1
    index: int
    block: str
    cause: str


class LiveWorker(Record):
    """A worker as `status` shows it."""

    name: str
    host: str
    device: str
    done: int
    holding: tuple[int, ...]


class Progress(Record):
    """A report on one job, or on several. The counts are of the blocks of all stages."""

    total: int
    done: int
    masked: int
    slow_left: int = 0  # the blocks that the time left depends on
    failures: tuple[Failure, ...] = ()
    workers: tuple[LiveWorker, ...] = ()
    pending_jobs: dict[str, int] = {}  # noqa: RUF012 (by the cluster's reason)
    elapsed: float = 0
    computed: int = 0  # blocks, in this session
    voxels: int = 0
    voxels_per_second: float | None = None
    seconds_left: float | None = None
    worker_seconds: dict[str, float] = {}  # noqa: RUF012
    clipped: tuple[int, ...] = ()
    is_stopped: bool = False  # by an error, which may come after the last block

    @property
    def left(self) -> int:
        return self.total - self.done - self.masked


def job_progress(marks: Marks, ledger: Ledger, started: float) -> Progress:
    """Count a job's blocks. The fields about workers and speed are left empty."""
    stages = marks.stages
    left = [int(np.count_nonzero(marks.left(stage.number))) for stage in stages]
    total = sum(stage.count for stage in stages)
    masked = sum(int(np.count_nonzero(marks.masked(stage.number))) for stage in stages)
    return Progress(
        total=total,
        done=total - masked - sum(left),
        masked=masked,
        # Stages that need no GPU are quick, so they are left out while there is other work.
        slow_left=sum(left[stage.number] for stage in stages if stage.needs_gpu) or sum(left),
        failures=tuple(
            Failure(stage=stage, index=index, block=stages[stage].describe_block(index), cause=why)
            for (stage, index), why in ledger.failures().items()
        ),
        elapsed=time.monotonic() - started,
        computed=ledger.blocks,
        voxels=ledger.voxels,
        clipped=tuple(ledger.clipped),
        is_stopped=ledger.fatal_error is not None,
    )
