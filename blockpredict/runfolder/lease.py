"""A lock for file systems with no `flock`: a file that names its holder, who keeps touching it."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from blockpredict.runfolder.folder import SILENCE_SECONDS, Session, new_session_name
from blockpredict.storage.records import read_record

_RENEW_SECONDS = 1.0
_SETTLE_SECONDS = 0.5


def is_leased(file: Path) -> bool:
    """Whether the holder lives. For one on another host, wait until it renews or expires."""
    holder = read_record(file, Session)
    if holder is None:
        return False
    if holder.is_here:
        return holder.process() is not None
    first = _renewed_at(file)
    deadline = time.monotonic() + min(first + SILENCE_SECONDS - time.time(), SILENCE_SECONDS)
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if _renewed_at(file) != first:
            return read_record(file, Session) is not None
    return False


@contextlib.contextmanager
def lease(file: Path) -> Iterator[bool]:
    """Hold a lease that was found free. Yields False if another process took it just then."""
    holder, ended = Session.of_this_process(new_session_name(), "none"), threading.Event()

    def is_ours() -> bool:
        return read_record(file, Session) == holder

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):  # a shared file system may fail once
                os.utime(file)

    file.write_text(holder.model_dump_json())  # a draft beside it would look like foreign data
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        time.sleep(_SETTLE_SECONDS)  # of two that found it free, the later writer wins
        yield is_ours()
    finally:
        ended.set()
        renewing.join()
        if is_ours():
            with contextlib.suppress(OSError):  # it then ends with this process
                os.truncate(file, 0)


def _renewed_at(file: Path) -> float:
    with file.open("rb") as opened:  # opening makes NFS drop its cached times
        return os.fstat(opened.fileno()).st_mtime
