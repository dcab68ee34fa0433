"""A session: rounds of blocks from the active jobs, until no job is left for these workers."""

import contextlib
import itertools
from collections.abc import Iterable

from blockpredict.errors import IncompleteError, LauncherError, StopRunError
from blockpredict.jobs.preparing import storage_faults
from blockpredict.launchers.base import AllocationSpec, Launcher
from blockpredict.runfolder.folder import RunFolder, Session
from blockpredict.runfolder.heartbeat import Heartbeat
from blockpredict.scheduler.interrupts import DeferredSignals
from blockpredict.scheduler.job import ActiveJob
from blockpredict.scheduler.job_queue import JobQueue
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.reporter import Reporter
from blockpredict.scheduler.rounds import Round, RoundExecutor
from blockpredict.scheduler.serial import SerialRounds
from blockpredict.scheduler.served import ServedRounds
from blockpredict.scheduler.worker_pool import WorkerPool, end_allocations
from blockpredict.scheduler.worker_registry import WorkerRegistry
from blockpredict.storage.records import write_record

_MOST_IDLE_ROUNDS = 50


class LiveSession:
    """Has the blocks of the queue's jobs done, and leaves no worker behind however it ends."""

    def __init__(
        self,
        queue: JobQueue,
        session_folder: RunFolder,
        spec: AllocationSpec,
        launcher: Launcher | None,
        observer: Observer,
    ) -> None:
        self._queue, self._session_folder = queue, session_folder
        self._spec, self._launcher = spec, launcher
        self._registry, self._signals = WorkerRegistry(), DeferredSignals()
        self._pool = WorkerPool(spec, launcher, self._registry) if launcher else None
        self._reporter = Reporter(queue.active, self._registry, observer)
        self._round_numbers = itertools.count()
        self._cluster_jobs_are_left = False

    def run(self, serial: bool) -> None:
        """Run rounds until no block is left to try, and then end the jobs."""
        kind = "serial" if serial else self._spec.workers.launcher
        self._record = Session.of_this_process(self._spec.name, kind)
        with storage_faults((OSError,)), contextlib.nullcontext() if serial else self._signals:
            self._session_folder.begin_session(self._spec.name, self._spec.workers)
            with Heartbeat(self._session_folder, self._record) as self._heartbeat:
                try:
                    self._enlist(self._queue.active.values())
                    with contextlib.closing(self._executor(serial)) as executor:
                        self._run_rounds(executor)
                finally:
                    self._cluster_jobs_are_left = not self._end_cluster_jobs()
                    self._heartbeat.cluster_jobs_are_left = self._cluster_jobs_are_left
                    self._reporter.show_notes()  # there may be no active job to report them
        for job in list(self._queue.active.values()):
            self._end(job)

    def release_jobs(self) -> None:
        """Report and unlock the jobs that are still active, after an error or a signal."""
        for job in list(self._queue.active.values()):
            try:
                self._queue.release(job, self._reporter.last_report(job))
            finally:
                job.locks.close()

    def _executor(self, serial: bool) -> RoundExecutor:
        if serial:
            return SerialRounds(
                self._session_folder, self._spec, self._registry, self._queue.active, self._tick
            )
        return ServedRounds(
            self._session_folder,
            self._spec,
            self._registry,
            self._pool,
            self._heartbeat,
            self._attend,
        )

    def _enlist(self, jobs: Iterable[ActiveJob]) -> None:
        for job in jobs:
            self._registry.retry_trackers[job.number] = job.retries
            self._reporter.add(job)
            if (
                job.folder.path != self._session_folder.path
            ):  # so that `status` and `cancel` find us
                pointer = self._record.model_copy(update={"home": str(self._session_folder.path)})
                with job.stopping_at_write_faults():
                    write_record(job.folder.session_file, pointer)
                job.locks.callback(self._delete_pointer, job.folder)

    def _delete_pointer(self, folder: RunFolder) -> None:
        if not self._cluster_jobs_are_left:  # else `cancel` needs it to find them
            with contextlib.suppress(OSError):  # one that is left points to no live session
                folder.session_file.unlink()

    def _run_rounds(self, executor: RoundExecutor) -> None:
        idle_rounds = 0
        while blocks := self._next_round(executor):
            # A failure may have proved to be a preemption. No worker starts for a stale count of 0.
            self._registry.changed_jobs.update(job.number for job, _ in blocks.batches)
            tries = self._registry.tries
            self._registry.end_round(finished=executor.run(blocks))
            for job, _ in blocks.batches:
                job.retries.end_batch()
            idle_rounds = idle_rounds + 1 if self._registry.tries == tries else 0
            if idle_rounds > _MOST_IDLE_ROUNDS:
                raise StopRunError(
                    f"Blocks were served {idle_rounds} times over, and none was finished. "
                    f"See the logs in {self._session_folder.logs}."
                )

    def _next_round(self, executor: RoundExecutor) -> Round | None:
        """End the jobs that have nothing left to try, start others, and gather their batches."""
        active = self._queue.active
        over = [job for job in active.values() if not job.next_batch()]
        if any(job.retries.failures() for job in over):
            executor.await_causes_of_death()
            over = [job for job in over if not job.next_batch()]
        if len(over) == len(active) and not self._queue.unstarted:
            return None  # the last jobs keep their locks until the workers have gone
        for job in over:
            self._end(job)
        self._start_more()
        return Round.gather(next(self._round_numbers), active.values())

    def _start_more(self) -> None:
        started = self._queue.start_some(self._spec.workers)
        self._enlist(started)
        for job in started:
            job.next_batch()

    def _end(self, job: ActiveJob) -> None:
        self._registry.retry_trackers.pop(job.number, None)
        self._queue.end(job, self._reporter.last_report(job))

    def _attend(self, blocks: Round) -> int:
        """While workers do a round: end its finished jobs, and plan others for the next.

        Returns about how many blocks are left.
        """
        for job in blocks.take_finished():
            self._end(job)
        self._start_more()
        self._tick()
        return self._reporter.blocks_to_try + self._queue.count_ready(self._spec.workers)

    def _tick(self) -> None:
        """Report progress, and raise if the session must end."""
        self._signals.check()
        self._heartbeat.check()
        self._reporter.show_notes()
        if self._reporter.is_due:
            if self._session_folder.cancel_file.exists():
                raise IncompleteError("The run was cancelled. The same command resumes it.")
            self._reporter.report(self._pool.pending if self._pool else {})

    def _end_cluster_jobs(self) -> bool:
        """Return False if some may still be running."""
        try:
            if self._launcher and self._pool:
                end_allocations(self._launcher, self._pool.ids())
        except LauncherError as error:
            self._registry.notes.append(
                f"Cluster jobs may still be running; run `blockpredict cancel` later. {error}"
            )
            return False
        return True
