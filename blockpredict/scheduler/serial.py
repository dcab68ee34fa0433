"""A run in the calling process, with the model on the calling thread."""

import threading
from collections.abc import Callable

import numpy as np

from blockpredict.engine.placement import describe_device, place_predictor
from blockpredict.engine.process import computing
from blockpredict.engine.sources import Sources
from blockpredict.errors import BlockpredictError, StopRunError, describe
from blockpredict.machine.devices import local_device
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.events import Event
from blockpredict.runfolder.folder import RunFolder
from blockpredict.scheduler.ledger import Ledger, Round
from blockpredict.stages.marks import Marks
from blockpredict.worker.pacing import Clock
from blockpredict.worker.pipeline import Pipeline, SickWorkerError


class SerialRun:
    """`tick` is called after each block, and raises to end the run."""

    def __init__(
        self, plan: Plan, folder: RunFolder, ledger: Ledger, tick: Callable[[], int]
    ) -> None:
        self._plan, self._folder, self._ledger, self._tick = plan, folder, ledger, tick
        self._marks, self._lock = Marks(folder, plan), threading.Lock()

    def run(self, sources: Sources, host: str) -> None:
        plan, device = self._plan, local_device(self._plan.config.workers.device)
        self._record({"kind": "hello", "job": "", "host": host})
        with computing(plan.config.model.precision):
            try:
                predictor = place_predictor(plan, sources, device)
            except BlockpredictError:
                raise
            except Exception as error:
                raise StopRunError(f"The model fails on {device}: {describe(error)}") from error
            pipeline = Pipeline(
                plan,
                self._folder,
                predictor,
                self._record,
                Clock(0),
                self._log,
                sources.mask_on(plan),
            )
            self._record({"kind": "ready", "device": describe_device(device)})
            self._tick()
            while blocks := self._ledger.next_round():
                try:
                    self._run_round(pipeline, blocks)
                except SickWorkerError as error:
                    raise StopRunError(f"The model fails on {device}: {error}") from error
                self._ledger.end_round(blocks, finished=True)

    def _run_round(self, pipeline: Pipeline, blocks: Round) -> None:
        indices = iter(np.flatnonzero(blocks.flags))

        def feed(may_take: Callable[[], bool], do: Callable[[int], bool]) -> None:
            while may_take():
                with self._lock:
                    given_up = self._ledger.doubts_the_job and not blocks.trial
                    index = None if given_up else next(indices, None)
                if index is None:
                    return
                if do(int(index)):
                    self._marks.mark_done(blocks.level, int(index))
                with self._lock:
                    self._tick()

        pipeline.run(feed, blocks.level, solo=False)

    def _record(self, event: Event) -> None:
        with self._lock:
            self._ledger.record("serial", event)

    def _log(self, text: str) -> None:
        with (self._folder.logs / "serial.log").open("a", encoding="utf-8") as file:
            print(text, file=file)
