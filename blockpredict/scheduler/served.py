"""Rounds that the block server hands out to worker processes."""

import shutil
import time
from collections.abc import Callable

from blockpredict.blockserver.mark_copier import MarkCopier
from blockpredict.blockserver.server import BlockServer
from blockpredict.launchers.base import AllocationSpec
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.heartbeat import Heartbeat
from blockpredict.runfolder.journal import JournalReader
from blockpredict.scheduler.rounds import Round
from blockpredict.scheduler.worker_pool import WorkerPool
from blockpredict.scheduler.worker_registry import WorkerRegistry
from blockpredict.storage.records import write_record

_LOCAL_TICK_SECONDS, _SHARED_TICK_SECONDS = 0.05, 0.25
_JOURNALS_PER_SECOND = 100  # to spare a shared file system


class ServedRounds:
    """Serves each round, and meanwhile reads the workers' journals and tends the pool."""

    def __init__(
        self,
        session_folder: RunFolder,
        spec: AllocationSpec,
        registry: WorkerRegistry,
        pool: WorkerPool | None,
        heartbeat: Heartbeat,
        attend: Callable[[Round], int],
    ) -> None:
        """`attend` is called often. It returns the number of blocks left, or raises to end."""
        self._session_folder, self._session = session_folder, spec.name
        self._registry, self._pool = registry, pool
        self._heartbeat, self._attend = heartbeat, attend
        self._journals = JournalReader(session_folder.journals(spec.name))
        self._pause = _LOCAL_TICK_SECONDS if spec.workers.on_this_host else _SHARED_TICK_SECONDS
        self._server = BlockServer(spec.workers, session_folder.logs / "block-server.log")

    def run(self, blocks: Round) -> bool:
        number = blocks.listing.number
        # A folder for each round, so that one round's marks can never be read as another's.
        tracking = self._session_folder.journals(self._session) / f"marks-{number}"
        write_record(self._session_folder.round_file(self._session), blocks.listing)
        ranges, timeout = blocks.mark_ranges(), blocks.timeout_seconds()
        if self._pool:
            settings = (job.plan.config.blocks for job, _ in blocks.batches)
            self._pool.blocks = max(settings, key=lambda each: each.timeout_seconds)
        self._server.serve(number, blocks.flags, tracking, ranges, timeout)
        state = "given up"
        try:
            state = self._wait_for_end(blocks)
        finally:
            if state != "finished":
                self._server.stop()
            blocks.stop_jobs_of(MarkCopier(tracking, blocks.mark_ranges()).copy())
            shutil.rmtree(tracking, ignore_errors=True)
        self._heartbeat.announce(None)
        self._read_journals()
        if state == "died":
            self._registry.notes.append("The block server died, and was started again.")
        if self._pool:
            self._pool.hurry()
        return state == "finished"

    def await_causes_of_death(self) -> None:
        if self._pool:
            time.sleep(4 * self._pause)
            statuses = self._pool.poll()
            self._read_journals()
            self._pool.judge(statuses)

    def close(self) -> None:
        self._server.stop()

    def _wait_for_end(self, blocks: Round) -> str:
        while True:
            statuses = self._pool.poll() if self._pool else {}
            self._read_journals()
            if blocks.is_pointless:
                if self._pool:
                    self._pool.judge(statuses)
                return "given up"
            left = self._attend(blocks)
            if self._pool:
                self._pool.tend(statuses, left)
            live = sum(worker.is_live for worker in self._registry.workers.values())
            state = self._server.wait(max(self._pause, live / _JOURNALS_PER_SECOND))
            if state != "serving":
                return state
            self._heartbeat.announce(self._server.address)

    def _read_journals(self) -> None:
        for name, event in self._journals.news():
            self._registry.record(name, event)
        for name, worker in self._registry.workers.items():
            if worker.gone and worker.allocation:
                self._journals.close(name)
