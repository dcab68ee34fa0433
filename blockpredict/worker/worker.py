"""A worker: loads the model once, then serves round after round until the scheduler ends."""

import functools
import math
import os
import signal
import socket
import threading
import time
import traceback
from dataclasses import dataclass

import psutil
import torch

from blockpredict.blockserver.client import dial_error, take_blocks
from blockpredict.engine.placement import describe_device, place_predictor
from blockpredict.engine.process import computing
from blockpredict.engine.sources import Sources
from blockpredict.errors import BlockpredictError, StopRunError, describe
from blockpredict.machine.devices import check_device, local_device
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.folder import (
    SILENCE_SECONDS,
    Address,
    Announcement,
    RunFolder,
    read_record,
)
from blockpredict.runfolder.journal import Journal
from blockpredict.worker.pacing import Clock
from blockpredict.worker.pipeline import Pipeline

RETIRED = 1
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGHUP)
# Per voxel. Beside so light a model, compression needs half of the cores.
_LIGHT_FLOPS = 100
_ALIVE_SECONDS = 5.0
_GONE_SECONDS = 2.0
_UNREACHABLE_SECONDS = 15.0


@dataclass(frozen=True)
class Seat:
    """A worker's place on its machine."""

    name: str
    job: str
    device: str  # as `workers.device` has it
    index: int  # among `count` workers that share the machine's GPUs
    count: int
    threads: int


class Worker:
    """Owns its process: it sets signal handlers, and exits when the scheduler has gone."""

    def __init__(self, folder: RunFolder, plan: Plan, session: str, seat: Seat) -> None:
        self._folder, self._plan, self._session, self._seat = folder, plan, session, seat
        self._journal = Journal(folder.journals(session), seat.name)
        self._pipeline: Pipeline | None = None
        self._clock: Clock | None = None
        self._signal = 0

    def work(self) -> int:
        """Gives the exit code."""
        if not self._folder.journals(self._session).is_dir():
            _log("The run has ended.")
            return 0
        self._journal.write({"kind": "hello", "job": self._seat.job, "host": socket.gethostname()})
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._on_signal)
        threading.Thread(target=self._watch_scheduler, daemon=True).start()
        try:
            # The model's file comes first: it may set torch's flags as for training.
            device, sharers = self._take_device()
            sources = Sources(self._plan.config, device)
            sources.check_against(self._plan)
            with computing(self._plan.config.model.precision):
                self._serve(self._start(sources, device, sharers))
        except Exception as error:
            _log(
                describe(error) if isinstance(error, BlockpredictError) else traceback.format_exc()
            )
            stops_all = isinstance(error, StopRunError)
            self._journal.write(
                {"kind": "stop" if stops_all else "retired", "text": describe(error)}
            )
            return RETIRED
        finally:
            self._journal.write({"kind": "bye"})
        return 128 + self._signal if self._signal else 0

    def _take_device(self) -> tuple[str, int]:
        """With the number of workers that share it."""
        plan, seat = self._plan, self._seat
        os.environ.setdefault("TOKIO_WORKER_THREADS", "1")  # else each lane starts one per core
        if "OMP_NUM_THREADS" not in os.environ:
            threads = min(seat.threads, torch.get_num_threads())
            light = plan.model.cost.flops_per_voxel < _LIGHT_FLOPS
            torch.set_num_threads(max(1, threads // 2) if light else threads)
        check_device(seat.device)
        device, sharers = local_device(seat.device), seat.count
        if device == "cuda":
            gpus = torch.cuda.device_count()
            device, sharers = f"cuda:{seat.index % gpus}", math.ceil(seat.count / gpus)
            torch.cuda.set_device(device)
        return device, sharers

    def _start(self, sources: Sources, device: str, sharers: int) -> Pipeline:
        plan, seat = self._plan, self._seat
        predictor = place_predictor(plan, sources, device, sharers)
        self._clock = Clock(start_up=max(0, time.time() - psutil.Process().create_time()))
        self._pipeline = Pipeline(
            plan,
            self._folder,
            predictor,
            self._journal.write,
            self._clock,
            _log,
            sources.mask_on(plan),
        )
        self._journal.write({"kind": "ready", "device": describe_device(device)})
        _log(f"Worker {seat.name} is ready on {socket.gethostname()}, {describe_device(device)}.")
        return self._pipeline

    def _serve(self, pipeline: Pipeline) -> None:
        tried, since = None, time.monotonic()
        while not self._signal:
            announcement = self._announcement()
            address = announcement and announcement.address
            if address != tried:
                tried, since = address, time.monotonic()
            waited = time.monotonic() - since
            if address and not self._is_unreachable(address, waited):
                pipeline.run(functools.partial(take_blocks, address), address.level, address.solo)
                since = time.monotonic()
            time.sleep(min(0.02 + waited / 10, 1))

    def _is_unreachable(self, address: Address, waited: float) -> bool:
        """A round that has just ended refuses too, and so does a killed scheduler's."""
        error = dial_error(address)
        if error and waited > _UNREACHABLE_SECONDS:
            before = self._announcement()
            time.sleep(3)
            if (now := self._announcement()) and now != before and now.address == address:
                raise BlockpredictError(
                    f"Can't reach the scheduler at {address.host}:{address.port} from "
                    f"{socket.gethostname()}: {error.strerror or error}. Set workers.host to an "
                    "address of the scheduler that this host can dial, and check the firewall."
                )
        return error is not None

    def _announcement(self) -> Announcement | None:
        found = read_record(self._folder.server_file, Announcement)
        return found if found and found.session == self._session else None

    def _watch_scheduler(self) -> None:
        """By this host's clock, since another's may differ."""
        last, heard, spoke = None, time.monotonic(), time.monotonic()
        while True:
            found, now = self._announcement(), time.monotonic()
            if found and found != last:
                last, heard = found, now
            ended = not found and not self._folder.live_session()
            if now - heard > (_GONE_SECONDS if ended else SILENCE_SECONDS):
                self._leave(ended)
            if now - spoke > _ALIVE_SECONDS:
                spoke = now
                self._report_alive()
            time.sleep(1)

    def _report_alive(self) -> None:
        try:
            seconds = self._clock.seconds() if self._clock else {}
            self._journal.write({"kind": "alive", "seconds": seconds})
        except OSError as error:
            _log(f"Can't write to the run folder: {error}")

    def _leave(self, ended: bool) -> None:
        try:
            _log("The run has ended." if ended else "The scheduler has gone silent. Leaving.")
            self._journal.write({"kind": "interrupted"})
            self._journal.write({"kind": "bye"})
        finally:
            os._exit(0 if ended else 1)

    def _on_signal(self, number: int, _: object) -> None:
        """A warning of the time limit leaves time to finish a block; the others do not."""
        self._journal.write({"kind": "interrupted"})
        if self._pipeline is None or self._signal == number == signal.SIGINT:
            self._journal.write({"kind": "bye"})
            os._exit(128 + number)
        self._signal = number
        self._pipeline.winding_up = True
        self._pipeline.abandoning |= number != signal.SIGUSR2


def _log(text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", flush=True)
