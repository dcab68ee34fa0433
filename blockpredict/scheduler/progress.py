"""How far a run is: counts from its marks, and the rest from its scheduler's last report."""

import time
from collections import Counter, deque

import numpy as np

from blockpredict.plans.facts import Record
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.events import ACTIVITIES
from blockpredict.scheduler.ledger import Ledger
from blockpredict.stages.marks import Marks

_RATE_SECONDS = 600.0
_RATE_SAMPLES = 20


class Failure(Record):
    level: int
    index: int
    block: str
    cause: str


class LiveWorker(Record):
    name: str
    host: str
    device: str
    done: int
    holding: tuple[int, ...]


class Progress(Record):
    """`total`, `done` and `masked` count the blocks of all levels."""

    total: int
    done: int
    masked: int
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

    @property
    def left(self) -> int:
        return self.total - self.done - self.masked


class Meter:
    def __init__(self, plan: Plan, marks: Marks, ledger: Ledger) -> None:
        self._plan, self._marks, self._ledger = plan, marks, ledger
        self._start = time.monotonic()
        self._samples: deque[tuple[float, int, int]] = deque()  # time, voxels, blocks

    def read(self, pending_jobs: dict[str, int]) -> Progress:
        plan, marks, ledger = self._plan, self._marks, self._ledger
        left = [int(np.count_nonzero(marks.left(level))) for level in marks.levels]
        total = sum(len(plan.grid(level)) for level in marks.levels)
        masked = sum(int(np.count_nonzero(marks.masked(level))) for level in marks.levels)
        voxel_rate, block_rate = self._rates()
        seconds: Counter[str] = Counter()
        for worker in ledger.workers.values():
            seconds.update(worker.seconds)
        return Progress(
            total=total,
            done=total - masked - sum(left),
            masked=masked,
            failures=tuple(
                Failure(
                    level=level, index=index, block=plan.describe_block(level, index), cause=why
                )
                for (level, index), why in ledger.failures().items()
            ),
            workers=tuple(
                LiveWorker(
                    name=w.name,
                    host=w.host,
                    device=w.device or "starting",
                    done=w.done,
                    holding=tuple(sorted(index for _, index in w.held)),
                )
                for w in ledger.workers.values()
                if w.is_live
            ),
            pending_jobs=pending_jobs,
            elapsed=time.monotonic() - self._start,
            computed=ledger.blocks,
            voxels=ledger.voxels,
            voxels_per_second=voxel_rate,
            # Lower levels need no model, so they are left out while there is other work.
            seconds_left=block_rate and (left[0] or sum(left)) / block_rate,
            worker_seconds={name: seconds[name] for name in ACTIVITIES},
            clipped=tuple(ledger.clipped),
        )

    def _rates(self) -> tuple[float | None, float | None]:
        """Over the last minutes, and from the first block on: the queue is no part of it."""
        now, samples, ledger = time.monotonic(), self._samples, self._ledger
        if not ledger.blocks and not any(worker.ready for worker in ledger.workers.values()):
            samples.clear()
        if not samples or samples[-1][2] != ledger.blocks:
            samples.append((now, ledger.voxels, ledger.blocks))
        while len(samples) > _RATE_SAMPLES and now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()
        if len(samples) < 2:
            return None, None
        (begin, *before), (end, *after) = samples[0], samples[-1]
        return (after[0] - before[0]) / (end - begin), (after[1] - before[1]) / (end - begin)
