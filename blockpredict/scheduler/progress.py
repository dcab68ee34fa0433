"""How far a job is: counts from its done marks, and the rest from its scheduler."""

import time

import numpy as np

from blockpredict.scheduler.retry_tracker import RetryTracker
from blockpredict.stages.job_record import JobRecord
from blockpredict.stages.output_stage import clipped_counter
from blockpredict.storage.records import Record


class Failure(Record):
    """A block that has used up its retries."""

    stage: str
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
    counts: dict[str, int] = {}  # noqa: RUF012 (the stages' counters, in this session)
    is_stopped: bool = False  # by an error, which may come after the last block

    @property
    def left(self) -> int:
        return self.total - self.done - self.masked

    def clipped(self, output: int) -> int:
        return self.counts.get(clipped_counter(output), 0)


def job_progress(record: JobRecord, retries: RetryTracker, started: float) -> Progress:
    """Count a job's blocks. The fields about workers and speed are left empty."""
    stages = record.stages
    left = {name: int(np.count_nonzero(record.left(name))) for name in stages}
    total = sum(len(stage.blocks) for stage in stages.values())
    masked = sum(int(np.count_nonzero(record.masked(name))) for name in stages)
    return Progress(
        total=total,
        done=total - masked - sum(left.values()),
        masked=masked,
        # Stages that need no GPU are quick, so they are left out while there is other work.
        slow_left=sum(n for name, n in left.items() if stages[name].needs_gpu)
        or sum(left.values()),
        failures=tuple(
            Failure(stage=stage, index=index, block=stages[stage].describe_block(index), cause=why)
            for (stage, index), why in retries.failures().items()
        ),
        elapsed=time.monotonic() - started,
        computed=retries.blocks,
        voxels=retries.voxels,
        counts=retries.counts,
        is_stopped=retries.fatal_error is not None,
    )
