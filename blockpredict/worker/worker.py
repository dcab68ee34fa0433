"""A worker process: it does round after round of blocks, until its scheduler ends."""

import functools
import os
import signal
import socket
import threading
import time
import traceback

import psutil

from blockpredict.blockserver.client import dial_error, take_blocks
from blockpredict.errors import BlockpredictError, describe
from blockpredict.machine.devices import Slot
from blockpredict.runfolder.events import Event
from blockpredict.runfolder.folder import SILENCE_SECONDS, Address, Announcement, RunFolder
from blockpredict.runfolder.journal import Journal
from blockpredict.runfolder.round_listing import RoundListing
from blockpredict.storage.records import read_record
from blockpredict.worker.open_stages import OpenStages
from blockpredict.worker.pacing import Clock
from blockpredict.worker.pipeline import Pipeline

WORKER_FAILED = 1
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGHUP)
_ALIVE_SECONDS = 5.0
_GONE_SECONDS = 2.0
_UNREACHABLE_SECONDS = 15.0


class Worker:
    """Owns its process: it sets signal handlers, and exits when the scheduler has gone."""

    def __init__(
        self, session_folder: RunFolder, session: str, name: str, cluster_job: str, slot: Slot
    ) -> None:
        """`cluster_job` is empty if it was started by hand."""
        self._session_folder, self._session = session_folder, session
        self._name, self._cluster_job = name, cluster_job
        self._journal = Journal(session_folder.journals(session), name)
        self._clock = Clock(start_up=max(0, time.time() - psutil.Process().create_time()))
        stages = OpenStages(slot, lambda text: self._report({"kind": "note", "text": text}))
        self._pipeline = Pipeline(stages, self._report, self._clock, _log)
        self._listing: RoundListing | None = None
        self._signal = 0

    def work(self) -> int:
        """Work until a signal or a fault, and return the exit code."""
        if not self._session_folder.journals(self._session).is_dir():
            _log("The run has ended.")
            return 0
        self._report(
            {"kind": "hello", "cluster_job": self._cluster_job, "host": socket.gethostname()}
        )
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:
                signal.signal(number, self._on_signal)
        os.environ.setdefault("TOKIO_WORKER_THREADS", "1")  # else each client starts one per core
        threading.Thread(target=self._watch_scheduler, daemon=True).start()
        try:
            self._do_rounds()
        except Exception as error:
            is_ours = isinstance(error, BlockpredictError)
            _log(describe(error) if is_ours else traceback.format_exc())
            self._report({"kind": "worker failed", "text": describe(error)})
            return WORKER_FAILED
        finally:
            self._report({"kind": "bye"})
        return 128 + self._signal

    def _do_rounds(self) -> None:
        if listing := self._listing_of(None):  # the model can load while the server starts
            self._pipeline.prepare(listing)
        tried, since = None, time.monotonic()
        while not self._signal:
            announcement = self._announcement()
            address = announcement and announcement.address
            if address != tried:
                tried, since = address, time.monotonic()
            waited = time.monotonic() - since
            listing = self._listing_of(address) if address else None
            if address and listing and not self._is_unreachable(address, waited):
                self._pipeline.run(functools.partial(take_blocks, address), listing)
                since = time.monotonic()
            time.sleep(min(0.02 + waited / 10, 1))

    def _listing_of(self, address: Address | None) -> RoundListing | None:
        """Return the listing of the round that is served at `address`, or else the latest."""
        if not (self._listing and address and self._listing.number == address.round):
            self._listing = read_record(
                self._session_folder.round_file(self._session), RoundListing
            )
        is_other = self._listing and address and self._listing.number != address.round
        return None if is_other else self._listing

    def _is_unreachable(self, address: Address, waited: float) -> bool:
        """Whether the server refuses us. Raises if a live scheduler's goes on refusing.

        A round that has just ended refuses too, and so does a killed scheduler's.
        """
        error = dial_error(address)
        if error and waited > _UNREACHABLE_SECONDS:
            before = self._announcement()
            time.sleep(3)
            if (now := self._announcement()) and now != before and now.address == address:
                raise BlockpredictError(
                    f"Can't reach the scheduler at {address.host}:{address.port} from "
                    f"{socket.gethostname()}: {error.strerror or error}. Set workers.host to an "
                    "address of the scheduler that this host can reach, and check the firewall."
                )
        return error is not None

    def _announcement(self) -> Announcement | None:
        found = read_record(self._session_folder.server_file, Announcement)
        return found if found and found.session == self._session else None

    def _watch_scheduler(self) -> None:
        """Exit once the heartbeat stops. It goes by this host's clock, as another's may differ."""
        last, heard, spoke = None, time.monotonic(), time.monotonic()
        while True:
            found, now = self._announcement(), time.monotonic()
            if found and found != last:
                last, heard = found, now
            live = None if found else self._session_folder.live_session()
            ended = not found and not (live and live.name == self._session)
            if now - heard > (_GONE_SECONDS if ended else SILENCE_SECONDS):
                self._leave(ended)
            if now - spoke > _ALIVE_SECONDS:
                spoke = now
                self._report_alive()
            time.sleep(1)

    def _report(self, event: Event) -> None:
        if event["kind"] == "ready":
            _log(f"Worker {self._name} is ready on {socket.gethostname()}, {event['device']}.")
        elif event["kind"] == "stop":
            _log(event["text"])
        self._journal.write(event)

    def _report_alive(self) -> None:
        try:
            self._report({"kind": "alive", "seconds": self._clock.seconds()})
        except OSError as error:
            _log(f"Can't write to the run folder: {error}")

    def _leave(self, ended: bool) -> None:
        try:
            _log("The run has ended." if ended else "The scheduler has gone silent. Leaving.")
            self._report({"kind": "interrupted"})
            self._report({"kind": "bye"})
        finally:
            os._exit(0 if ended and not self._pipeline.stopped_jobs else 1)

    def _on_signal(self, number: int, _: object) -> None:
        """Wind up. A warning of the time limit leaves time to finish a block; the others do not."""
        self._report({"kind": "interrupted"})
        if not self._pipeline.is_ready or self._signal == number == signal.SIGINT:
            self._report({"kind": "bye"})
            os._exit(128 + number)
        self._signal = number
        self._pipeline.winding_up = True
        self._pipeline.abandoning |= number != signal.SIGUSR2


def _log(text: str) -> None:
    print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}", flush=True)
