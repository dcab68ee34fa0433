"""Which jobs wait, which are active, and how each one starts and ends."""

import contextlib
import itertools
import os
import time
import traceback
from collections import defaultdict, deque
from dataclasses import replace
from functools import cached_property

from blockpredict.config import WorkersConfig
from blockpredict.errors import BlockpredictError, BusyError, ConfigError, IncompleteError
from blockpredict.jobs.chain import check_readers_of_time_lapse, config_of
from blockpredict.jobs.completion_cache import CompletionCache
from blockpredict.jobs.completion_record import seal_products
from blockpredict.jobs.effort import RUNNING
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.outlook import ChangesOfJobs
from blockpredict.jobs.pending_redo import store_redo
from blockpredict.jobs.planner import Decision, Planner
from blockpredict.jobs.preparing import prepare, storage_faults, store_searches
from blockpredict.jobs.redo import Redo
from blockpredict.jobs.stored import Stored
from blockpredict.machine.devices import choose_device
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.locks import holding_locks, keeping_workers_out, refuse_if_locked
from blockpredict.scheduler.cancelling import end_leftover_allocations
from blockpredict.scheduler.job import ActiveJob, JobRun
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.progress import Progress, job_progress
from blockpredict.scheduler.retry_tracker import RetryTracker

_PLANNING_SECONDS = 0.25  # at a time, while there are blocks to serve
_MOST_ACTIVE = 1000
_FILES_PER_ACTIVE_JOB = 8  # its locks, and its volumes in a run in one process


class JobQueue:
    """Starts each job once those that it reads from are complete. A failure stops only those."""

    def __init__(
        self, jobs: Jobs, observer: Observer, serial: bool, overwrite: bool, redo: Redo
    ) -> None:
        self._jobs, self._observer = jobs, observer
        self._serial, self._overwrite, self._redo = serial, overwrite, redo
        self.runs = {job: JobRun(job, job.config) for job in jobs.selected}
        self.active: dict[int, ActiveJob] = {}
        self.unstarted = len(self.runs)
        self._numbers = itertools.count()
        self._ready: dict[WorkersConfig, deque[JobRun]] = defaultdict(deque)
        self._left_out = ChangesOfJobs(jobs, report=observer.noted)
        self._cache = CompletionCache()
        self._ended_sessions: set[str] = set()
        self._most_active = min(_MOST_ACTIVE, os.sysconf("SC_OPEN_MAX") // _FILES_PER_ACTIVE_JOB)
        for run in self.runs.values():
            if redo and len(self.runs) > 1:
                store_redo(run.config, self._redo_of(run.job))
            self._queue_if_ready(run)

    def next_ready(self) -> JobRun | None:
        """Return a job that could start now."""
        return next((runs[0] for runs in self._ready.values() if runs), None)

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
        if not (self.unstarted or self._serial):
            self._jobs.kept.clear()  # workers load their own models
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
            self._fail(active.run, error)
        else:
            self._cache.store(active.run.config, active.record, active.watched)
            self._succeed(active.run, progress)
        finally:
            self.release(active, progress)

    def release(self, active: ActiveJob, progress: Progress) -> None:
        """Tell the observer that a job has ended, and drop its locks."""
        del self.active[active.number]
        with active.locks:
            self._observer.ended(active.plan, progress)

    def _start(self, run: JobRun) -> ActiveJob | None:
        """Return None if the job is refused, or complete already."""
        self.unstarted -= 1
        try:
            self._left_out.check_left_out(run.job, self.runs)
            run.config = config_of(self._jobs, run.job)
            # A config of one job is always planned in full, since its plan is shown.
            known = self._cache.look_up(run.config) if self._jobs.is_many else None
            if known and not self._redo:
                total, masked = known.total, known.masked
                self._succeed(run, Progress(total=total, done=total - masked, masked=masked))
                return None
            active = self._plan_and_lock(run)
        except BlockpredictError as error:
            self._fail(run, error)
            return None
        if isinstance(active, Decision):
            self._keep_exports(run, active)
            return None
        self.active[active.number] = active
        if active.record.is_complete():
            self.end(active, job_progress(active.record, active.retries, active.started))
            return None
        return active

    def _plan_and_lock(self, run: JobRun) -> ActiveJob | Decision:
        """Return only the decision for a complete job that has no blocks, and so no locks."""
        jobs, config, note = self._jobs, run.config, self._observer.noted
        folder, sources = RunFolder(config.run_folder), jobs.sources(run.job, config)
        with contextlib.ExitStack() as held:
            held.callback(sources.close)
            refuse_if_locked(config)
            planner = Planner(sources, note, RUNNING, self._redo_of(run.job))
            decision = planner.decide(self._overwrite, jobs.is_many, jobs.reads)
            if decision.stored.remains:
                return decision
            if not decision.is_complete:
                check_readers_of_time_lapse(jobs, run.job, self.runs)
            if self._serial or config.workers.launcher == "local":
                choose_device(config.workers.device)  # refuses one that is not here
            if not self._serial:
                sources.close()
            held.enter_context(holding_locks(config))
            if Stored.read(config).on_disk != decision.stored:
                raise BusyError("Another process has just changed the output. Try again.")
            self._observer.planned(decision)
            end_leftover_allocations(folder, self._ended_sessions)
            discards = decision.changes is None or decision.changes.is_stale
            alone = keeping_workers_out(folder) if discards else contextlib.nullcontext()
            with alone, storage_faults():
                record = prepare(decision, note)
            return ActiveJob(run, next(self._numbers), decision, record, sources, held.pop_all())

    def _keep_exports(self, run: JobRun, decision: Decision) -> None:
        record = decision.record
        self._observer.planned(decision)
        with contextlib.suppress(OSError):  # these only spare the next command some reading
            assert decision.changes
            store_searches(decision.changes, record)
            seal_products(record)
        self._cache.store(run.config, record, decision.watched)
        progress = job_progress(record, RetryTracker(record), time.monotonic())
        self._succeed(run, progress)
        self._observer.ended(record.plan, progress)

    def _redo_of(self, job: Job) -> Redo:
        """A region is in the first input of the chain's first step that `--only` has left."""
        if not self._jobs.is_many:
            if self._redo.mask and not job.config.mask:
                raise ConfigError("--redo mask needs a config with a mask.")
            return self._redo
        path = (job.first_step or job.config).input[0].location
        if self._redo.ranges and path not in self._read_by_selected:
            path = "" if any(map(self.runs.get, job.earlier)) else job.config.input[0].location
        return replace(self._redo, path=path)

    @cached_property
    def _read_by_selected(self) -> set[str]:
        return {volume.location for job in self.runs for volume in job.config.input}

    def _queue_if_ready(self, run: JobRun) -> None:
        if all(each.progress for each in map(self.runs.get, run.job.earlier) if each):
            self._ready[run.config.workers].append(run)

    def _succeed(self, run: JobRun, progress: Progress) -> None:
        run.progress = progress
        self._observer.settled(run)
        for reader in filter(None, map(self.runs.get, run.job.readers)):
            self._queue_if_ready(reader)

    def _fail(self, run: JobRun, error: BlockpredictError) -> None:
        run.error = error
        traceback.clear_frames(error.__traceback__)  # they hold its model and its volumes
        self._observer.settled(run)
        for reader in filter(None, map(self.runs.get, run.job.readers)):
            if reader.error is None:
                self.unstarted -= 1
                reason = f"It reads {run.config.output[0].path}, which is not complete."
                self._fail(reader, IncompleteError(reason))
