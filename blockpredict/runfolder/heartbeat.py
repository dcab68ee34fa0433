"""Telling workers where blocks are served, and that the scheduler lives."""

import contextlib
import itertools
import threading
from typing import Self

from blockpredict.errors import StopRunError
from blockpredict.runfolder.folder import Address, Announcement, RunFolder, Session
from blockpredict.storage.records import write_record

_BEAT_SECONDS = 1.0


class Heartbeat:
    """Rewrites the announcement on a thread, as cluster commands can stall the scheduler."""

    def __init__(self, folder: RunFolder, session: Session) -> None:
        self._folder, self._session = folder, session
        self.cluster_jobs_are_left = True  # then the session stays on record, for `cancel`
        self._address: Address | None = None
        self._fault: OSError | StopRunError | None = None
        self._beats, self._lock, self._ended = (
            itertools.count(),
            threading.Lock(),
            threading.Event(),
        )
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)

    def __enter__(self) -> Self:
        write_record(self._folder.session_file, self._session, durable=True)
        self._beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        if self._folder.read_session() == self._session:
            with contextlib.suppress(OSError):  # it must not hide why the run has ended
                self._folder.server_file.unlink(missing_ok=True)
                if not self.cluster_jobs_are_left:
                    self._folder.session_file.unlink()

    def announce(self, address: Address | None) -> None:
        if address != self._address:
            self._address = address
            self._beat()

    def check(self) -> None:
        """Raise if beats keep failing."""
        if self._fault:
            raise self._fault

    def _beat(self) -> None:
        with self._lock:
            if self._folder.read_session() != self._session:
                raise StopRunError(
                    f"{self._folder.path} was deleted, or taken over by another scheduler."
                )
            announcement = Announcement(
                session=self._session.name, beat=next(self._beats), address=self._address
            )
            write_record(self._folder.server_file, announcement, private=True)

    def _keep_beating(self) -> None:
        misses = 0
        while not self._ended.wait(_BEAT_SECONDS):
            try:
                self._beat()
                misses = 0
            except (OSError, StopRunError) as fault:
                # A shared file system may fail once and work again.
                misses += 1
                self._fault = fault if misses >= 5 else self._fault
