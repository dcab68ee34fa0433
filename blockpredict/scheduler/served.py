"""Rounds that the block server hands out to worker processes."""

import shutil
import time
from collections.abc import Callable

from blockpredict.blockserver.mark_copier import MarkCopier
from blockpredict.blockserver.server import BlockServer
from blockpredict.launchers.base import JobSpec
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.heartbeat import Heartbeat
from blockpredict.runfolder.journal import JournalReader
from blockpredict.scheduler.fleet import Fleet
from blockpredict.scheduler.roster import Roster
from blockpredict.scheduler.rounds import Round
from blockpredict.storage.records import write_record

_LOCAL_TICK_SECONDS, _SHARED_TICK_SECONDS = 0.05, 0.25
_JOURNALS_PER_SECOND = 100  # to spare a shared file system


class ServedRounds:
    """Serves each round, and meanwhile reads the workers' journals and tends the fleet."""

    def __init__(
        self,
        home: RunFolder,
        spec: JobSpec,
        roster: Roster,
        fleet: Fleet | None,
        heartbeat: Heartbeat,
        attend: Callable[[Round], int],
    ) -> None:
        """`attend` is called often. It returns the number of blocks left, or raises to end."""
        self._home, self._session, self._roster, self._fleet = home, spec.name, roster, fleet
        self._heartbeat, self._attend = heartbeat, attend
        self._journals = JournalReader(home.journals(spec.name))
        is_local = spec.workers.launcher == "local"
        self._pause = _LOCAL_TICK_SECONDS if is_local else _SHARED_TICK_SECONDS
        self._server = BlockServer(spec.workers, home.logs / "block-server.log")

    def run(self, blocks: Round) -> bool:
        number = blocks.listing.number
        # A folder for each round, so that one round's marks can never be read as another's.
        tracking = self._home.journals(self._session) / f"marks-{number}"
        write_record(self._home.round_file(self._session), blocks.listing)
        ranges, timeout = blocks.mark_ranges(), blocks.timeout_seconds()
        if self._fleet:
            settings = (job.plan.config.blocks for job, _ in blocks.batches)
            self._fleet.blocks = max(settings, key=lambda each: each.timeout_seconds)
        self._server.serve(number, blocks.flags, tracking, ranges, timeout)
        state = "given up"
        try:
            state = self._wait_for_end(blocks)
        finally:
            if state != "finished":
                self._server.stop()
            MarkCopier(tracking, blocks.mark_ranges()).copy()
            shutil.rmtree(tracking, ignore_errors=True)
        self._heartbeat.announce(None)
        self._read_journals()
        if state == "died":
            self._roster.notes.append("The block server died, and was started again.")
        if self._fleet:
            self._fleet.hurry()
        return state == "finished"

    def await_causes_of_death(self) -> None:
        if self._fleet:
            time.sleep(4 * self._pause)
            statuses = self._fleet.poll()
            self._read_journals()
            self._fleet.judge(statuses)

    def close(self) -> None:
        self._server.stop()

    def _wait_for_end(self, blocks: Round) -> str:
        while True:
            statuses = self._fleet.poll() if self._fleet else {}
            self._read_journals()
            if blocks.is_pointless:
                if self._fleet:
                    self._fleet.judge(statuses)
                return "given up"
            left = self._attend(blocks)
            if self._fleet:
                self._fleet.tend(statuses, left)
            live = sum(worker.is_live for worker in self._roster.workers.values())
            state = self._server.wait(max(self._pause, live / _JOURNALS_PER_SECOND))
            if state != "serving":
                return state
            self._heartbeat.announce(self._server.address)

    def _read_journals(self) -> None:
        for name, event in self._journals.news():
            self._roster.record(name, event)
        for name, worker in self._roster.workers.items():
            if worker.gone and worker.cluster_job:
                self._journals.close(name)
