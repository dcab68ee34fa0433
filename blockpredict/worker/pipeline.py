"""A worker's blocks: lanes read and write on threads, while the calling thread computes."""

import math
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from numpy.typing import NDArray

from blockpredict.engine.predictor import Computed, Predictor, Prepared
from blockpredict.errors import BlockpredictError, StopRunError, describe
from blockpredict.machine.devices import lane_count
from blockpredict.outputs.arrays import Outputs, checksum
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.checksums import Checksums
from blockpredict.runfolder.events import Event
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.mask_record import MaskRecord
from blockpredict.volumes.mask import Mask
from blockpredict.worker.pacing import Clock, Gate


class Feed(Protocol):
    def __call__(self, may_take: Callable[[], bool], do: Callable[[int], bool]) -> None:
        """While `may_take`, take a block and `do` it. Return when there is none."""


class SickWorkerError(BlockpredictError):
    """This worker fails on any input."""


class _Returned(Exception):
    """The block goes back through no fault of its own."""


class Pipeline:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        predictor: Predictor,
        report: Callable[[Event], None],
        clock: Clock,
        log: Callable[[str], None],
        mask: Mask | None = None,
    ) -> None:
        self._plan, self._predictor, self._clock = plan, predictor, clock
        self._send, self._log = report, log
        self._outputs, self._checksums = (
            Outputs(plan),
            Checksums(folder, plan, predictor.device.type),
        )
        self._mask, self._mask_record = mask, MaskRecord(folder, plan)
        self._gate = Gate()
        self._held: set[int] = set()
        self._fault: BaseException | None = None
        # Plain flags, so that a signal handler may set them.
        self.winding_up = False  # finish the block being computed, and take no other
        self.abandoning = False  # finish only what is being written
        predictor.note = lambda text: self._report({"kind": "note", "text": text})

    def run(self, feed: Feed, level: int, solo: bool) -> None:
        """One round. Raises `StopRunError` or `SickWorkerError` once its blocks are handed back."""
        lanes = lane_count(self._plan.block_bytes + self._plan.block_input_bytes)
        work: queue.SimpleQueue[tuple[Prepared, Future[Computed]] | None] = queue.SimpleQueue()
        self._gate.set_closed(False)
        open_lanes = set(range(1 if solo else lanes))

        def lane(number: int) -> None:
            try:
                self._lane(feed, level, work)
            finally:
                open_lanes.remove(number)
                work.put(None)

        for number in list(open_lanes):
            threading.Thread(target=lane, args=(number,), daemon=True).start()
        was_idle = False
        while open_lanes:
            item = None
            try:
                if self._stopping:
                    self._gate.set_closed(True)
                if item := work.get(timeout=0.2):
                    self._compute(*item)
            except queue.Empty:
                # Lanes without a block may be waiting on the server, for other workers' blocks.
                if self._stopping and not self._held and was_idle:
                    break
                was_idle = not self._held
            except BaseException as error:  # Ctrl-C in one process: no lane may go on writing
                self._fault = self._fault or error
            if item and not item[1].done():
                item[1].set_exception(_Returned())
        if self._fault:
            raise self._fault

    @property
    def _stopping(self) -> bool:
        return self.winding_up or self.abandoning or self._fault is not None

    def _lane(self, feed: Feed, level: int, work: "queue.SimpleQueue[Any]") -> None:
        entered = False

        def may_take() -> bool:
            nonlocal entered
            entered = not self._stopping and self._gate.enter()
            return entered

        def do(index: int) -> bool:
            nonlocal entered
            self._report({"kind": "taken", "level": level, "index": index})
            entered = False
            self._held.add(index)
            try:
                return self._do(level, index, work)
            finally:
                self._held.discard(index)

        try:
            feed(may_take, do)
        except BaseException as error:
            self._fault = self._fault or error
        finally:
            if entered:
                self._gate.leave()

    def _do(self, level: int, index: int, work: "queue.SimpleQueue[Any]") -> bool:
        outcome: Event = {"kind": "returned"}
        try:
            blocks, clipped = self._make(level, index, work)
            with self._clock.doing("write"):
                self._write(level, index, blocks)
            outcome = {"kind": "done", "clipped": clipped}
        except _Returned:
            pass
        except StopRunError as error:
            self._fault = self._fault or error
        except SickWorkerError as error:
            # The block may be what broke the device. Left unreported, it counts as lost.
            name = self._plan.describe_block(level, index)
            self._fault = SickWorkerError(f"at {name}: {error}")
            return False
        except Exception as error:
            self._log(
                f"{self._plan.describe_block(level, index)} failed:\n{traceback.format_exc()}"
            )
            if fault := self._predictor.fault_of_transfer():
                self._fault = self._fault or SickWorkerError(fault)
            elif not self._predictor.made_room_after(error):
                outcome = {"kind": "failed", "text": describe(error)}
        self._report({**outcome, "level": level, "index": index})
        return outcome["kind"] == "done"

    def _make(
        self, level: int, index: int, work: "queue.SimpleQueue[Any]"
    ) -> tuple[list[NDArray[Any]], list[int]]:
        roi, start = self._plan.grid(level).roi(index), time.perf_counter()
        if level:
            self._gate.leave()
            with self._clock.doing("read"):
                return self._outputs.downsample(level, roi), []
        result: Future[Computed] = Future()
        try:
            if self._stopping:
                raise _Returned
            with self._clock.doing("read"):
                if self._mask:
                    self._mask_record.witness(self._mask, index)
                work.put((self._predictor.read(roi), result))
        except BaseException:
            self._gate.leave()
            raise
        self._gate.measured(read=time.perf_counter() - start)
        computed = result.result()
        with self._clock.doing("write"):
            return self._predictor.fetch(computed), computed.clipped

    def _write(self, level: int, index: int, blocks: list[NDArray[Any]]) -> None:
        self._outputs.check_run_id()
        try:
            self._checksums.record(level, index, checksum(blocks))
        except OSError as error:
            raise StopRunError(
                f"Can't write to the run folder: {error}\nFree some space or mend the permissions."
            ) from error
        self._outputs.write(level, self._plan.grid(level).roi(index), blocks)

    def _compute(self, block: Prepared, result: Future[Computed]) -> None:
        start, passes = time.perf_counter(), 0

        def before_pass(following: int) -> None:
            nonlocal passes
            if self.abandoning or self._fault:
                raise _Returned
            each = (time.perf_counter() - start) / passes if passes else math.inf
            self._gate.expect(following and following * each)
            passes += 1

        try:
            self._gate.leave(ahead=math.inf)
            if self._stopping:
                raise _Returned
            with self._clock.doing("compute"):
                result.set_result(self._predictor.compute(block, before_pass))
            self._gate.measured(block=time.perf_counter() - start)
        except (_Returned, StopRunError) as error:
            result.set_exception(error)
        except Exception as error:
            # The traceback holds the failed pass's tensors.
            traceback.clear_frames(error.__traceback__)
            if fault := self._predictor.fault_of_device(block):
                self._log(traceback.format_exc())
                self._fault = SickWorkerError(
                    f"{describe(error)}\nOn harmless input it fails too: {fault}"
                )
            result.set_exception(self._fault if fault else error)
        finally:
            self._gate.expect(0)

    def _report(self, event: Event) -> None:
        self._send({**event, "seconds": self._clock.seconds()})
