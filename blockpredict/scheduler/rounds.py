"""Serving a run's blocks to worker processes, round after round."""

import time
from collections.abc import Callable

from blockpredict.blockserver.server import BlockServer
from blockpredict.errors import StopRunError
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.heartbeat import Heartbeat
from blockpredict.runfolder.journal import JournalReader
from blockpredict.scheduler.fleet import Fleet
from blockpredict.scheduler.ledger import Ledger, Round
from blockpredict.stages.block_time import block_timeout_seconds
from blockpredict.stages.marks import Marks

_LOCAL_TICK_SECONDS, _SHARED_TICK_SECONDS = 0.05, 0.25
_JOURNALS_PER_SECOND = 100  # to spare a shared file system
_MOST_IDLE_ROUNDS = 50


class Supervisor:
    """`tick` is called often. It gives the number of blocks left, and raises to end the run."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        session: str,
        ledger: Ledger,
        fleet: Fleet | None,
        heartbeat: Heartbeat,
        tick: Callable[[], int],
    ) -> None:
        self._ledger, self._fleet, self._heartbeat, self._tick = ledger, fleet, heartbeat, tick
        self._marks, self._journals = Marks(folder, plan), JournalReader(folder.journals(session))
        workers, timeout = plan.config.workers, block_timeout_seconds(plan)
        self._pause = _LOCAL_TICK_SECONDS if workers.launcher == "local" else _SHARED_TICK_SECONDS
        self._server = BlockServer(workers, timeout, folder.logs / "block-server.log")

    def run(self) -> None:
        idle_rounds = 0
        try:
            while blocks := self._ledger.next_round() or self._last_look():
                before = self._ledger.settled
                self._ledger.end_round(blocks, finished=self._serve(blocks))
                idle_rounds = idle_rounds + 1 if self._ledger.settled == before else 0
                if idle_rounds > _MOST_IDLE_ROUNDS:
                    raise StopRunError(
                        f"Blocks were served {idle_rounds} times over, and none was finished. "
                        f"See the logs in {self._server.log.parent}."
                    )
        finally:
            self._server.stop()

    def _last_look(self) -> Round | None:
        """The launcher may yet say why a worker died, and a preemption is no failure."""
        if self._fleet and self._ledger.failures():
            time.sleep(4 * self._pause)
            statuses = self._fleet.poll()
            self._read_journals()
            self._fleet.tend(statuses, blocks_left=0)
        return self._ledger.next_round()

    def _serve(self, blocks: Round) -> bool:
        """True if each block of the round was handed out, and came back or was lost."""
        self._marks.take_over_from_server(blocks.level)
        self._server.serve(blocks, self._marks.tracking_path(blocks.level))
        state = "serving"
        while state == "serving":
            self._attend()
            live = sum(worker.is_live for worker in self._ledger.workers.values())
            state = self._server.wait(max(self._pause, live / _JOURNALS_PER_SECOND))
            if state == "serving" and self._ledger.doubts_the_job and not blocks.trial:
                self._server.stop()
                state = "given up"
            self._heartbeat.announce(self._server.address)
        self._read_journals()
        if state == "died":
            self._ledger.notes.append("The block server died, and was started again.")
        if self._fleet:
            self._fleet.hurry()
        return state == "finished"

    def _attend(self) -> None:
        statuses = self._fleet.poll() if self._fleet else {}
        self._read_journals()
        left = self._tick()
        if self._fleet:
            self._fleet.tend(statuses, left)

    def _read_journals(self) -> None:
        for name, event in self._journals.news():
            self._ledger.record(name, event)
        for name, worker in self._ledger.workers.items():
            if worker.gone and worker.job:
                self._journals.close(name)
