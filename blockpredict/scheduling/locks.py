"""One scheduler at a time for each output and each run folder."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from blockpredict.config import Config, is_url
from blockpredict.errors import BusyError, OutputError
from blockpredict.scheduling.run_folder import RunFolder

_LOCK_NAME = ".blockpredict.lock"


def refuse_if_live(folder: RunFolder) -> None:
    """Also holds where a file system's locks do not reach from host to host."""
    session, first = folder.live_session(), folder.last_beat()
    # Of another host's scheduler, only time can tell whether it has died.
    while session and not session.is_here and folder.last_beat() == first:
        time.sleep(0.2)
        session = folder.live_session()
    if session:
        raise BusyError(
            f"Another scheduler (process {session.pid} on {session.host}) is running the job in "
            f"{folder.path}. Wait for it, or stop it with `blockpredict cancel`."
        )


def refuse_if_locked(config: Config) -> None:
    """Creates nothing."""
    refuse_if_live(RunFolder(config.run_folder))
    for place in _places(config):
        if os.path.lexists(place / _LOCK_NAME):  # false, not an error, in a closed folder
            with _locked(place):
                pass


@contextmanager
def holding_locks(config: Config) -> Iterator[None]:
    """The kernel drops the locks of a process that dies."""
    with ExitStack() as stack:
        for place in _places(config):
            stack.enter_context(_locked(place))
        refuse_if_live(RunFolder(config.run_folder))
        yield


def _places(config: Config) -> list[Path]:
    outputs = [Path(output.path) for output in config.output if not is_url(output.path)]
    return list(dict.fromkeys(place.resolve() for place in [*outputs, config.run_folder]))


@contextmanager
def _locked(place: Path) -> Iterator[None]:
    lock = filelock.FileLock(place / _LOCK_NAME)
    try:
        lock.acquire(timeout=0.5)  # `refuse_if_locked` of another process holds it for an instant
    except filelock.Timeout:
        raise BusyError(
            f"Another scheduler holds the lock of {place}. Wait for it, or stop it with "
            "`blockpredict cancel` and its config."
        ) from None
    except OSError as error:
        raise OutputError(
            f"Can't write to {place}: {error.strerror}. Mend that, or choose another place."
        ) from error
    try:
        yield
    finally:
        lock.release()
