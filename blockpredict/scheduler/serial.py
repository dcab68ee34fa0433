"""Rounds in the calling process, with the model on the calling thread."""

import functools
import socket
import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from blockpredict.errors import BlockpredictError, StopRunError, describe
from blockpredict.launchers.base import AllocationSpec
from blockpredict.machine.devices import Slot, choose_device
from blockpredict.runfolder.events import Event
from blockpredict.runfolder.folder import RunFolder
from blockpredict.scheduler.job import ActiveJob
from blockpredict.scheduler.rounds import Round
from blockpredict.scheduler.worker_registry import WorkerRegistry
from blockpredict.worker.open_stages import OpenStages
from blockpredict.worker.pacing import Clock
from blockpredict.worker.pipeline import BrokenDeviceError, Pipeline


class SerialRounds:
    """Feeds a worker's pipeline from a list, with no block server, and sets the done marks."""

    def __init__(
        self,
        session_folder: RunFolder,
        spec: AllocationSpec,
        registry: WorkerRegistry,
        jobs: Mapping[int, ActiveJob],
        tick: Callable[[], None],
    ) -> None:
        """`tick` is called after each block, and raises to end the session."""
        self._session_folder, self._registry = session_folder, registry
        self._jobs, self._tick = jobs, tick
        self._device, self._lock = spec.workers.device, threading.Lock()
        self._stages = OpenStages(
            Slot(self._device),
            lambda text: self._record({"kind": "note", "text": text}),
            lambda number: jobs[number].sources,
        )
        self._clock = Clock(0)
        self._record({"kind": "hello", "cluster_job": "", "host": socket.gethostname()})

    def run(self, blocks: Round) -> bool:
        pipeline = Pipeline(self._stages, self._record, self._clock, self._log)
        pipeline.is_ready = len(blocks.batches) > 1  # so that it blames a job, and not itself
        try:
            pipeline.prepare(blocks.listing)
        except Exception as error:  # there is no other worker to try this job on
            job, _ = blocks.batches[0]
            job.retries.fatal_error = (
                error if isinstance(error, BlockpredictError) else self._fault(describe(error))
            )
            return True
        self._tick()
        numbers = map(int, np.flatnonzero(blocks.flags))
        try:
            pipeline.run(functools.partial(self._feed, blocks, numbers), blocks.listing)
        except BrokenDeviceError as error:
            raise self._fault(str(error)) from error
        return True

    def await_causes_of_death(self) -> None:
        pass

    def close(self) -> None:
        self._stages.close_unused()

    def _feed(
        self,
        blocks: Round,
        numbers: Iterator[int],
        may_take: Callable[[], bool],
        do: Callable[[int], bool],
    ) -> None:
        while may_take():
            with self._lock:
                number = None if blocks.is_pointless else next(numbers, None)
            if number is None:
                return
            if do(number):
                batch, index = blocks.listing.locate(number)
                with (job := self._jobs[batch.job]).stopping_at_write_faults():
                    job.record.of[batch.stage].mark(index)
            with self._lock:
                self._tick()

    def _fault(self, text: str) -> StopRunError:
        return StopRunError(f"The model fails on {choose_device(self._device)}: {text}")

    def _record(self, event: Event) -> None:
        with self._lock:
            self._registry.record("serial", event)

    def _log(self, text: str) -> None:
        with (self._session_folder.logs / "serial.log").open("a", encoding="utf-8") as file:
            print(text, file=file)
