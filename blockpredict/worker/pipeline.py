"""A worker's blocks: I/O threads read and write them, while the calling thread computes."""

import contextlib
import functools
import math
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from blockpredict.errors import BlockpredictError, StopRunError, describe
from blockpredict.machine.devices import io_thread_count
from blockpredict.runfolder.events import Event
from blockpredict.runfolder.round_listing import ListedBatch, RoundListing
from blockpredict.stages.stage import BlockProcessor
from blockpredict.worker.open_stages import OpenStage, OpenStages
from blockpredict.worker.pacing import BlockTimer, Clock, Gate, Ticket

# A worker that can open none of so many jobs is itself at fault, as on a node that lacks a mount.
_MOST_UNOPENED_JOBS = 8
_TRIES_TO_OPEN, _SECONDS_BETWEEN_TRIES = 3, 0.3


class Feed(Protocol):
    """Where blocks come from: the block server, or a list in this process."""

    def __call__(self, may_take: Callable[[], bool], do: Callable[[int], bool]) -> None:
        """While `may_take`, take a block and `do` it. Return when there is none."""


class BrokenDeviceError(BlockpredictError):
    """This worker fails on any input."""


class _Returned(Exception):
    """The block goes back through no fault of its own."""


class Pipeline:
    """Takes the blocks of a round, of whatever job and stage, and reports what became of each."""

    def __init__(
        self,
        stages: OpenStages,
        report: Callable[[Event], None],
        clock: Clock,
        log: Callable[[str], None],
    ) -> None:
        self._stages, self._send, self._clock, self._log = stages, report, clock, log
        self._gate = Gate()
        # Calls for the computing thread. None only wakes it.
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        self._held: set[object] = set()
        self._fault: BaseException | None = None  # ends this worker
        self._unopened_jobs = 0
        self._round_jobs: set[int] = set()
        self.stopped_jobs: set[int] = set()  # with those that this worker can't open
        self.is_ready = False  # it has opened a stage
        # Plain flags, so that a signal handler may set them.
        self.winding_up = False  # finish the block being computed, and take no other
        self.abandoning = False  # finish only what is being written

    def prepare(self, listing: RoundListing) -> None:
        """Open the first stage of a round, since a block's timeout counts from taking it."""
        self._round_jobs = {batch.job for batch in listing.batches}
        if self.is_ready and len(listing.batches) > 1:
            return
        # Until one opens, so that a worker on a bad node retires before it fails any block.
        for batch in listing.batches:
            if batch.job in self.stopped_jobs:
                continue
            try:
                self._open(batch)
                return
            except StopRunError as error:
                self._stop_job(batch, error)
            except _Returned:
                if self._fault:
                    raise self._fault from None

    def run(self, feed: Feed, listing: RoundListing) -> None:
        """Do one round. A fault of this worker is raised once its blocks are handed back."""
        self.prepare(listing)
        largest = max(batch.block_bytes for batch in listing.batches)
        running = set(range(1 if listing.isolated else io_thread_count(largest)))
        self._gate.set_closed(False)
        for number in list(running):
            arguments = (feed, listing, functools.partial(running.remove, number))
            threading.Thread(target=self._io_thread, args=arguments, daemon=True).start()
        self._compute_while(running)
        if self._fault:
            raise self._fault

    @property
    def _stopping(self) -> bool:
        stopped = self._round_jobs <= self.stopped_jobs
        return self.winding_up or self.abandoning or stopped or self._fault is not None

    def _compute_while(self, running: set[int]) -> None:
        """Serve the calls of the I/O threads until they have ended."""
        was_idle = False
        while running:
            call = None
            try:
                if self._stopping:
                    self._gate.set_closed(True)
                if call := self._calls.get(timeout=0.2):
                    _settle(*call)
            except queue.Empty:
                # Threads without a block may be waiting on the server, for other workers' blocks.
                if self._stopping and not self._held and was_idle:
                    return
                was_idle = not self._held
            except BaseException as error:  # Ctrl-C in one process: no thread may go on writing
                self._fault = self._fault or error
            if call and not call[1].done():
                call[1].set_exception(_Returned())

    def _on_computing_thread(self, function: Callable[..., Any], *arguments: Any) -> Any:
        result: Future[Any] = Future()
        self._calls.put((functools.partial(function, *arguments), result))
        return result.result()

    def _io_thread(self, feed: Feed, listing: RoundListing, ended: Callable[[], None]) -> None:
        ticket = Ticket(self._gate)
        try:
            feed(
                lambda: not self._stopping and ticket.take(),
                functools.partial(self._do, listing, ticket),
            )
        except BaseException as error:
            self._fault = self._fault or error
        finally:
            ticket.give_back()
            ended()
            self._calls.put(None)

    def _do(self, listing: RoundListing, ticket: Ticket, number: int) -> bool:
        """Make one block, and report the outcome. True if it is stored."""
        batch, index = listing.locate(number)
        block: Event = {"kind": "taken", "job": batch.job, "stage": batch.stage, "index": index}
        self._report(block)
        self._held.add(ticket)
        try:
            with self._stages.holding(batch) as opened:
                outcome = self._try_block(batch, opened, index, ticket)
            if outcome:
                self._report({**block, **outcome})
        finally:
            ticket.give_back()
            self._held.discard(ticket)
        return outcome is not None and outcome["kind"] == "done"

    def _try_block(
        self, batch: ListedBatch, opened: OpenStage | None, index: int, ticket: Ticket
    ) -> Event | None:
        """Return the outcome, or None if the block should count as lost with this worker."""
        try:
            if self._stopping or batch.job in self.stopped_jobs:
                raise _Returned
            opened = opened or self._on_computing_thread(self._open, batch)
            return {"kind": "done", "counts": self._make(opened, index, ticket)}
        except _Returned:
            pass
        except StopRunError as error:
            self._stop_job(batch, error)
        except BrokenDeviceError as error:
            assert opened
            # The block may be what broke the device.
            self._fault = BrokenDeviceError(f"at {opened.stage.describe_block(index)}: {error}")
            return None
        except Exception as error:
            if opened and self._counts_against_block(opened, index, error):
                return {"kind": "failed", "text": describe(error)}
        return {"kind": "returned"}

    def _counts_against_block(self, opened: OpenStage, index: int, error: Exception) -> bool:
        self._log(f"{opened.stage.describe_block(index)} failed:\n{traceback.format_exc()}")
        if fault := opened.processor.device_fault(None):
            self._fault = self._fault or BrokenDeviceError(fault)
            return False
        return not opened.processor.recovered_from(error)

    def _open(self, batch: ListedBatch) -> OpenStage:
        for tries_left in reversed(range(_TRIES_TO_OPEN if self.is_ready else 1)):
            if batch.job in self.stopped_jobs:
                raise _Returned
            try:
                with self._clock.doing("start-up"):
                    opened = self._stages.open(batch)
                break
            except StopRunError:
                raise
            except Exception as error:
                if not tries_left:
                    self._give_up(batch, error)
                    raise _Returned from error
                time.sleep(_SECONDS_BETWEEN_TRIES)
        if not self.is_ready:
            self.is_ready = True
            self._report({"kind": "ready", "device": opened.processor.device})
        return opened

    def _give_up(self, batch: ListedBatch, error: Exception) -> None:
        """Leave a job that can't be opened to other workers. End, if none has ever opened here."""
        self._unopened_jobs += 1
        enough = min(len(self._round_jobs), _MOST_UNOPENED_JOBS)
        if not self.is_ready and self._unopened_jobs >= enough:
            self._fault = self._fault or error
            return
        self.stopped_jobs.add(batch.job)
        self._log(f"The job in {batch.run_folder} can't be opened:\n{traceback.format_exc()}")
        self._report({"kind": "unable", "job": batch.job, "text": describe(error)})

    def _stop_job(self, batch: ListedBatch, error: StopRunError) -> None:
        if batch.job not in self.stopped_jobs:
            self.stopped_jobs.add(batch.job)
            self._report({"kind": "stop", "job": batch.job, "text": describe(error)})

    def _make(self, opened: OpenStage, index: int, ticket: Ticket) -> dict[str, int]:
        processor = opened.processor
        if not processor.computes_alone:
            ticket.give_back()  # the gate only keeps blocks from queueing for the device
        start = time.perf_counter()
        with contextlib.ExitStack() as held:
            with self._clock.doing("read"):
                made_from = held.enter_context(opened.reading(index))
                block = processor.read(index)
            if processor.computes_alone:
                self._gate.measured(read=time.perf_counter() - start)
                result = self._on_computing_thread(self._compute_alone, processor, block, ticket)
            else:
                with self._clock.doing("compute"):
                    result = processor.compute(block, self._check_abandoned)
        del block  # before the write needs memory
        with self._clock.doing("write"):
            written = processor.write(index, result)
            opened.add_to_record(index, made_from, written)
        return dict(written.counts)

    def _compute_alone(self, processor: BlockProcessor, block: Any, ticket: Ticket) -> Any:
        timer = BlockTimer(self._gate)

        def before_pass(following: int) -> None:
            self._check_abandoned()
            timer.before_pass(following)

        try:
            ticket.give_back(ahead=math.inf)
            if self._stopping:
                raise _Returned
            with self._clock.doing("compute"):
                result = processor.compute(block, before_pass)
            timer.finish()
            return result
        except (_Returned, StopRunError):
            raise
        except Exception as error:
            # The traceback holds the failed pass's tensors.
            traceback.clear_frames(error.__traceback__)
            if fault := processor.device_fault(block):
                self._log(traceback.format_exc())
                self._fault = BrokenDeviceError(
                    f"{describe(error)}\nOn harmless input it fails too: {fault}"
                )
                raise self._fault from error
            raise
        finally:
            self._gate.expect(0)

    def _check_abandoned(self, _following: int = 0) -> None:
        if self.abandoning or self._fault or self._round_jobs <= self.stopped_jobs:
            raise _Returned

    def _report(self, event: Event) -> None:
        self._send({**event, "seconds": self._clock.seconds()})


def _settle(call: Callable[[], Any], result: Future[Any]) -> None:
    try:
        result.set_result(call())
    except Exception as error:
        result.set_exception(error)
