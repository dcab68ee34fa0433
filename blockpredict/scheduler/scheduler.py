"""One `run` command, over one job or many."""

import contextlib

from blockpredict.config import Config, WorkersConfig
from blockpredict.errors import BlockpredictError, RefusedError
from blockpredict.jobs.job import Jobs
from blockpredict.jobs.plates import describe_plate
from blockpredict.jobs.preparing import storage_faults
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.jobs.stored import Stored
from blockpredict.launchers import allocation_spec, make_launcher
from blockpredict.launchers.base import Launcher
from blockpredict.runfolder.folder import RunFolder, new_session_name
from blockpredict.runfolder.locks import holding_folder_lock, refuse_if_locked
from blockpredict.scheduler.cancelling import end_leftover_allocations
from blockpredict.scheduler.job import JobRun
from blockpredict.scheduler.job_queue import JobQueue
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.session import LiveSession
from blockpredict.tasks.task import task_named


def run_jobs(
    jobs: Jobs, observer: Observer, serial: bool, overwrite: bool, redo: Redo = NO_REDO
) -> list[JobRun]:
    """Run every job that can be run, on one pool of workers, or with `serial` in this process.

    Each ends with its progress or its error. What stops them all, such as `cancel`, is raised.
    """
    queue = JobQueue(jobs, observer, serial, overwrite, redo)
    try:
        _Scheduler(jobs, queue, observer, serial, overwrite).run()
    finally:
        written = {o.path for run in queue.runs.values() if run.progress for o in run.config.output}
        with storage_faults():
            for path, plate in jobs.plates.items():
                if any(f"{path}/{well}/{field}" in written for well, field in plate.fields()):
                    describe_plate(path, plate)
    return list(queue.runs.values())


class _Scheduler:
    """Runs a session for each set of `workers` that the jobs ask for."""

    def __init__(
        self, jobs: Jobs, queue: JobQueue, observer: Observer, serial: bool, overwrite: bool
    ) -> None:
        self._session_folder, self._queue = RunFolder(jobs.session_folder), queue
        self._observer = observer
        self._serial, self._overwrite = serial, overwrite
        self._has_own_home = jobs.session_folder != jobs.selected[0].config.run_folder

    def run(self) -> None:
        while run := self._queue.next_ready():
            self._run_session(run.config)

    def _run_session(self, first: Config) -> None:
        workers = first.workers
        spec = allocation_spec(new_session_name(), workers, self._session_folder.path)
        launcher = None if self._serial else make_launcher(spec)
        if not self._can_launch(workers, launcher):
            return
        with contextlib.ExitStack() as stack:
            if launcher and self._has_work(first):
                stack.enter_context(
                    launcher.prestart(task_named(first.task).model_to_preload(first))
                )
            self._queue.start_some(workers)
            if not self._queue.active:
                return
            session = LiveSession(self._queue, self._session_folder, spec, launcher, self._observer)
            stack.callback(session.release_jobs)
            if self._has_own_home:
                stack.enter_context(holding_folder_lock(self._session_folder))
                end_leftover_allocations(self._session_folder)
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
            return self._overwrite or not Stored.read(config).looks_complete(config)
        except BlockpredictError:  # planning will say the same
            return False
