"""Which jobs wait, which are active, and how each one starts and ends."""

import contextlib
import itertools
import os
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Sequence

from blockpredict.config import WorkersConfig
from blockpredict.errors import BlockpredictError, BusyError, IncompleteError
from blockpredict.jobs.planner import Planner
from blockpredict.jobs.preparing import prepare, storage_faults
from blockpredict.jobs.stored import Stored
from blockpredict.machine.devices import choose_device
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.locks import holding_locks, keeping_workers_out, refuse_if_locked
from blockpredict.scheduler.cancelling import end_leftover_allocations
from blockpredict.scheduler.job import ActiveJob, Job
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.progress import Progress, job_progress

_PLANNING_SECONDS = 0.25  # at a time, while there are blocks to serve
_MOST_ACTIVE = 1000
_FILES_PER_ACTIVE_JOB = 8  # its locks, and its volumes in a run in one process


class JobQueue:
    """Starts each job once those that it reads from are complete. A failure stops only those."""

    def __init__(
        self, jobs: Sequence[Job], observer: Observer, serial: bool, overwrite: bool
    ) -> None:
        self._observer, self._serial, self._overwrite = observer, serial, overwrite
        self.active: dict[int, ActiveJob] = {}
        self.unstarted = len(jobs)
        self._numbers = itertools.count()
        self._ready: dict[WorkersConfig, deque[Job]] = defaultdict(deque)
        self._readers: dict[Job, list[Job]] = defaultdict(list)
        self._ended_sessions: set[str] = set()
        self._most_active = min(_MOST_ACTIVE, os.sysconf("SC_OPEN_MAX") // _FILES_PER_ACTIVE_JOB)
        for job in jobs:
            for source in set(job.after):
                self._readers[source].append(job)
            if not job.after:
                self._ready[job.config.workers].append(job)

    def next_ready(self) -> Job | None:
        """Return a job that could start now."""
        return next((jobs[0] for jobs in self._ready.values() if jobs), None)

    def count_ready(self, workers: WorkersConfig) -> int:
        return len(self._ready[workers])

    def start_some(self, workers: WorkersConfig) -> list[ActiveJob]:
        """Start jobs for these workers: until one is active, and then for a moment more."""
        ready, started = self._ready[workers], []
        deadline = time.monotonic() + _PLANNING_SECONDS
        while ready and len(self.active) < self._most_active:
            if active := self._start(ready.popleft()):
                started.append(active)
            if self.active and time.monotonic() > deadline:
                break
        return started

    def fail_ready(self, workers: WorkersConfig, error: BlockpredictError) -> None:
        """Fail the jobs that could start on these workers."""
        while self._ready[workers]:
            self.unstarted -= 1
            self._fail(self._ready[workers].popleft(), error)

    def end(self, active: ActiveJob, progress: Progress) -> None:
        """Complete or fail a job that has no block left to try, and release it."""
        try:
            active.finish(progress)
        except BlockpredictError as error:
            self._fail(active.job, error)
        else:
            self._succeed(active.job)
        finally:
            self.release(active, progress)

    def release(self, active: ActiveJob, progress: Progress) -> None:
        """Tell the observer that a job has ended, and drop its locks."""
        del self.active[active.number]
        with active.locks:
            self._observer.ended(active.plan, progress)

    def _start(self, job: Job) -> ActiveJob | None:
        """Return None if the job is refused, or complete already."""
        self.unstarted -= 1
        try:
            job.get_ready()
            if job.progress:
                job.sources.close()
                self._succeed(job)
                return None
            active = self._plan_and_lock(job)
        except BlockpredictError as error:
            job.sources.close()
            self._fail(job, error)
            return None
        self.active[active.number] = active
        if active.marks.is_complete():
            self.end(active, job_progress(active.marks, active.ledger, active.started))
            return None
        return active

    def _plan_and_lock(self, job: Job) -> ActiveJob:
        config, folder = job.config, RunFolder(job.config.run_folder)
        with contextlib.ExitStack() as held:
            held.callback(job.sources.close)
            refuse_if_locked(config)
            planner = Planner(
                config, job.sources, self._observer.noted, thorough=True, redo=job.redo
            )
            decision = planner.decide(self._overwrite, job.keeps_finished, job.other_reads)
            if self._serial or config.workers.launcher == "local":
                choose_device(config.workers.device)  # refuses one that is not here
            if not self._serial:
                job.sources.close()
            held.enter_context(holding_locks(config))
            if Stored.read(config) != decision.stored:
                raise BusyError("Another process has just changed the output. Try again.")
            self._observer.planned(decision)
            end_leftover_allocations(folder, self._ended_sessions)
            discards = not decision.resumes or decision.to_redo is not None
            alone = keeping_workers_out(folder) if discards else contextlib.nullcontext()
            with alone, storage_faults():
                prepare(decision, folder, self._observer.noted)
            return ActiveJob(job, next(self._numbers), decision.plan, held.pop_all())

    def _succeed(self, job: Job) -> None:
        self._observer.settled(job)
        for reader in self._readers.pop(job, ()):
            if all(source.progress for source in reader.after):
                self._ready[reader.config.workers].append(reader)

    def _fail(self, job: Job, error: BlockpredictError) -> None:
        job.error = error
        traceback.clear_frames(error.__traceback__)  # they hold its model and its volumes
        self._observer.settled(job)
        for reader in self._readers.pop(job, ()):
            if reader.error is None:
                self.unstarted -= 1
                reason = f"It reads {job.config.output[0].path}, which is not complete."
                self._fail(reader, IncompleteError(reason))
