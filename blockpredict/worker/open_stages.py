"""The stages that a worker has open."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockpredict.errors import StopRunError
from blockpredict.machine.devices import Slot
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.locks import lock_as_worker
from blockpredict.runfolder.round_listing import ListedBatch
from blockpredict.stages import stages_of
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext
from blockpredict.volumes.sources import Sources

Key = tuple[int, int, int]  # the numbers of a job, of its stage and of a time point


@dataclass(frozen=True)
class OpenStage:
    """A stage with its processor."""

    stage: Stage
    processor: BlockProcessor
    lock: ExitStack


class OpenStages:
    """Opens a stage on first use, and then closes those in which no block is held."""

    def __init__(
        self,
        slot: Slot,
        note: Callable[[str], None],
        sources_of: Callable[[int], Sources | None] = lambda _: None,
    ) -> None:
        """`sources_of` returns what planning has opened for a job, in a run in one process."""
        self._slot, self._note, self._sources_of = slot, note, sources_of
        self._open: dict[Key, OpenStage] = {}
        self._users: Counter[Key] = Counter()
        self._kept: dict[str, Any] = {}
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, batch: ListedBatch) -> Iterator[OpenStage | None]:
        """Keep a stage from being closed. Yields None if it is not open yet."""
        key = batch.job, batch.stage, batch.point
        with self._lock:
            self._users[key] += 1
        try:
            yield self._open.get(key)
        finally:
            with self._lock:
                self._users -= Counter([key])

    def open(self, batch: ListedBatch) -> OpenStage:
        """Return the stage of a batch. Only the computing thread calls this."""
        key = batch.job, batch.stage, batch.point
        if key not in self._open:
            self.close_unused()
            folder = RunFolder(Path(batch.run_folder))
            with ExitStack() as lock:
                if self._slot.threads is not None:  # else the scheduler's own locks cover it
                    lock.enter_context(lock_as_worker(folder))
                self._open[key] = OpenStage(*self._opened(batch, folder), lock.pop_all())
        return self._open[key]

    def _opened(self, batch: ListedBatch, folder: RunFolder) -> tuple[Stage, BlockProcessor]:
        plan = folder.read_plan()
        if plan is None:
            raise FileNotFoundError(
                f"There is no plan in {folder.path}. Check that this host sees that folder."
            )
        if plan.run_id != batch.run_id:
            raise StopRunError(f"{folder.path} was taken over by another run.")
        stage = stages_of(plan)[batch.stage].at(batch.point)
        sources = None if plan.time_points else self._sources_of(batch.job)
        context = StageContext(folder, self._slot, self._note, sources, self._kept)
        return stage, stage.open(context)

    def close_unused(self) -> None:
        with self._lock:
            unused = [self._open.pop(key) for key in list(self._open) if not self._users[key]]
        for each in unused:
            with each.lock:
                each.processor.close()
