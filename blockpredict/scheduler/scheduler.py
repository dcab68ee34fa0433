"""One `run` command, over one job or many."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from blockpredict.config import Config, WorkersConfig
from blockpredict.errors import BlockpredictError, RefusedError
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.jobs.stored import Stored
from blockpredict.launchers import allocation_spec, make_launcher
from blockpredict.launchers.base import Launcher
from blockpredict.runfolder.folder import RunFolder, new_session_name
from blockpredict.runfolder.locks import holding_folder_lock, refuse_if_locked
from blockpredict.scheduler.cancelling import end_leftover_allocations
from blockpredict.scheduler.job import Job, Outcome
from blockpredict.scheduler.job_queue import JobQueue
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.session import LiveSession
from blockpredict.volumes.sources import Sources


def run_job(
    config: Config,
    sources: Sources,
    observer: Observer,
    serial: bool,
    overwrite: bool,
    redo: Redo = NO_REDO,
) -> Outcome:
    """Run a single job. Returns only if every block is stored."""
    job = Job(config, sources, redo=redo)
    Scheduler([job], config.run_folder, observer, serial, overwrite).run()
    if job.error:
        raise job.error
    assert job.outcome
    return job.outcome


class Scheduler:
    """Runs jobs on one pool of workers, or with `serial` in this process.

    `home` is the folder for the session's own files: a single job's run folder, or for several
    jobs a folder that belongs to none of them.
    """

    def __init__(
        self, jobs: Sequence[Job], home: Path, observer: Observer, serial: bool, overwrite: bool
    ) -> None:
        self._home, self._observer = RunFolder(home), observer
        self._serial, self._overwrite = serial, overwrite
        self._has_own_home = not (len(jobs) == 1 and jobs[0].config.run_folder == home)
        self._queue = JobQueue(jobs, observer, serial, overwrite)

    def run(self) -> None:
        """Give each job its outcome or its error. Raises what stops them all, such as `cancel`."""
        # Jobs that ask for other workers get a session of their own, once this one has no work.
        while job := self._queue.next_ready():
            self._run_session(job.config)

    def _run_session(self, first: Config) -> None:
        workers = first.workers
        spec = allocation_spec(new_session_name(), workers, self._home.path)
        launcher = None if self._serial else make_launcher(spec)
        if not self._can_launch(workers, launcher):
            return
        with contextlib.ExitStack() as stack:
            if launcher and self._has_work(first):
                stack.enter_context(launcher.prestart(None if first.segment else first.model))
            self._queue.start_some(workers)
            if not self._queue.active:
                return
            session = LiveSession(self._queue, self._home, spec, launcher, self._observer)
            stack.callback(session.release_jobs)
            if self._has_own_home:
                stack.enter_context(holding_folder_lock(self._home))
                end_leftover_allocations(self._home)
            session.run(self._serial)

    def _can_launch(self, workers: WorkersConfig, launcher: Launcher | None) -> bool:
        try:
            if launcher:
                launcher.check()
        except RefusedError as error:
            self._queue.fail_ready(workers, error)
            return False
        return True

    def _has_work(self, config: Config) -> bool:
        try:
            refuse_if_locked(config)
            return self._overwrite or not Stored.read(config).is_complete(config)
        except BlockpredictError:  # planning will say the same
            return False
