"""Reporting a session's progress: to the observer, and to each job's folder for `status`."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from blockpredict.runfolder.events import ACTIVITIES
from blockpredict.scheduler.job import ActiveJob
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.progress import LiveWorker, Progress, job_progress
from blockpredict.scheduler.worker_registry import WorkerRegistry
from blockpredict.storage.records import write_record

_REPORT_SECONDS = 0.25
_MOST_TIME_REPORTING = 0.05
_RATE_SECONDS = 600.0
_RATE_SAMPLES = 20
_SUMMED = ("total", "done", "masked", "computed", "voxels")


class Reporter:
    """Counts again only the jobs in which something has happened."""

    def __init__(
        self, jobs: Mapping[int, ActiveJob], registry: WorkerRegistry, observer: Observer
    ) -> None:
        self._jobs, self._registry, self._observer = jobs, registry, observer
        self._counts: dict[int, Progress] = {}  # of the active jobs
        self._ended: Counter[str] = Counter()  # the sums of the others
        self._changed_before: set[int] = set()
        self._samples: deque[tuple[float, int, int]] = deque()  # time, voxels, blocks
        self._start, self._due = time.monotonic(), 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @property
    def blocks_to_try(self) -> int:
        """Those of the active jobs that are neither done nor failed, at the last report."""
        return sum(counts.left - len(counts.failures) for counts in self._counts.values())

    def add(self, job: ActiveJob) -> None:
        self._counts[job.number] = job_progress(job.record, job.retries, job.started)

    def show_notes(self) -> None:
        while self._registry.notes:
            self._observer.noted(self._registry.notes.pop(0))

    def report(self, pending_jobs: dict[str, int]) -> None:
        start, rates = time.monotonic(), self._rates()
        # Twice, since a block's mark follows the news of it.
        changed = self._registry.changed_jobs | self._changed_before
        self._changed_before, self._registry.changed_jobs = self._registry.changed_jobs, set()
        for number, job in self._jobs.items():
            if number in changed or len(self._jobs) == 1:
                self.add(job)
                report = self._with_pace(self._counts[number], number, rates, pending_jobs)
                with job.stopping_at_write_faults():
                    write_record(job.folder.progress_file, report)
        self._observer.progressed(self._with_pace(self._totals(), None, rates, pending_jobs))
        spent = time.monotonic() - start
        self._due = start + max(_REPORT_SECONDS, spent / _MOST_TIME_REPORTING)

    def last_report(self, job: ActiveJob) -> Progress:
        """Store and return the final progress of a job."""
        self.show_notes()
        self._counts.pop(job.number, None)
        counts = job_progress(job.record, job.retries, job.started)
        self._ended.update({name: getattr(counts, name) for name in _SUMMED})
        report = self._with_pace(counts, job.number, self._rates(), {})
        report = report.model_copy(update={"workers": ()})
        with contextlib.suppress(OSError):  # it must not hide why the job has ended
            write_record(job.folder.progress_file, report)
        return report

    def _totals(self) -> Progress:
        active = self._counts.values()
        sums: dict[str, Any] = {
            name: self._ended[name] + sum(getattr(counts, name) for counts in active)
            for name in (*_SUMMED, "slow_left")
        }
        failures = tuple(failure for counts in active for failure in counts.failures)
        return Progress(**sums, failures=failures, elapsed=time.monotonic() - self._start)

    def _with_pace(
        self,
        counts: Progress,
        job: int | None,
        rates: tuple[float | None, float | None],
        pending_jobs: dict[str, int],
    ) -> Progress:
        """Add the workers and their speed. `job` is whose blocks to list, or None for all."""
        voxel_rate, block_rate = rates
        seconds: Counter[str] = Counter()
        for worker in self._registry.workers.values():
            seconds.update(worker.seconds)
        workers = tuple(
            LiveWorker(
                name=w.name,
                host=w.host,
                device=w.device or "starting",
                done=w.done,
                holding=tuple(sorted(i for of, (_, i) in w.held if job in (of, None))),
            )
            for w in self._registry.workers.values()
            if w.is_live
        )
        pace = {
            "workers": workers,
            "pending_jobs": pending_jobs,
            "voxels_per_second": voxel_rate,
            "seconds_left": block_rate and counts.slow_left / block_rate,
            "worker_seconds": {name: float(seconds[name]) for name in ACTIVITIES},
        }
        return counts.model_copy(update=pace)

    def _rates(self) -> tuple[float | None, float | None]:
        """Voxels and blocks a second, over the last minutes. Waiting in the queue is left out."""
        now, samples, registry = time.monotonic(), self._samples, self._registry
        if not registry.blocks and not any(worker.ready for worker in registry.workers.values()):
            samples.clear()
        if not samples or samples[-1][2] != registry.blocks:
            samples.append((now, registry.voxels, registry.blocks))
        while len(samples) > _RATE_SAMPLES and now - samples[0][0] > _RATE_SECONDS:
            samples.popleft()
        if len(samples) < 2:
            return None, None
        (begin, *before), (end, *after) = samples[0], samples[-1]
        return (after[0] - before[0]) / (end - begin), (after[1] - before[1]) / (end - begin)
