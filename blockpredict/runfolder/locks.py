"""One scheduler at a time for each output and run folder, and no old worker in a new run."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from blockpredict.config import Config, is_url
from blockpredict.errors import BusyError, OutputError
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.lease import is_leased, lease

_LOCK_NAME = ".blockpredict.lock"
_WORKERS_LOCK_NAME = ".workers.lock"
_WORKERS_EXIT_SECONDS = 10.0
_PATIENCE_SECONDS = 0.5  # `refuse_if_locked` of another process holds a lock for an instant
# From Lustre without its flock option, NFS without its lock daemon, and FUSE.
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}


def refuse_if_live(folder: RunFolder) -> None:
    """Refuse if a scheduler is alive here. It works where locks do not reach across hosts."""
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
    """Refuse if another scheduler has this job. It creates nothing."""
    refuse_if_live(RunFolder(config.run_folder))
    for place in _places(config):
        if os.path.lexists(place / _LOCK_NAME):  # false, not an error, in a closed folder
            with _locked(place, only_look=True):
                pass


@contextmanager
def holding_locks(config: Config) -> Iterator[None]:
    """Lock the outputs and the run folder. A lock ends with the process that holds it."""
    with ExitStack() as stack:
        for place in _places(config):
            stack.enter_context(_locked(place))
        refuse_if_live(RunFolder(config.run_folder))
        yield


@contextmanager
def holding_folder_lock(folder: RunFolder) -> Iterator[None]:
    """Lock the folder of a session that has several jobs."""
    with _locked(folder.path):
        refuse_if_live(folder)
        yield


def lock_as_worker(folder: RunFolder) -> ExitStack:
    """Show that this process may write a job's blocks, until the result is closed."""
    held = ExitStack()
    with suppress(OSError):  # no flock here, or no folder, which reading the plan reports
        descriptor = os.open(folder.path / _WORKERS_LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        held.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return held


@contextmanager
def keeping_workers_out(folder: RunFolder) -> Iterator[None]:
    """Refuse while a worker of an earlier session lives: frozen in a write, it would finish it."""
    with ExitStack() as stack:
        is_free = True
        with suppress(OSError):  # no worker has been here, or there is no flock
            descriptor = os.open(folder.path / _WORKERS_LOCK_NAME, os.O_RDWR)
            stack.callback(os.close, descriptor)
            is_free = _flock(descriptor, _WORKERS_EXIT_SECONDS)
        if not is_free:
            raise BusyError(
                f"A worker of an earlier run in {folder.path} is still alive, and could write old "
                "blocks over new ones. Wait a minute for it to exit, or kill it if it is frozen."
            )
        yield


def _places(config: Config) -> list[Path]:
    outputs = [Path(output.blocks_path) for output in config.output if not is_url(output.path)]
    return list(dict.fromkeys(place.resolve() for place in [*outputs, config.run_folder]))


@contextmanager
def _locked(place: Path, only_look: bool = False) -> Iterator[None]:
    file = place / _LOCK_NAME
    with ExitStack() as stack:
        try:
            place.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            try:
                free = _flock(descriptor)
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                free = not is_leased(file) and (only_look or stack.enter_context(lease(file)))
        except OSError as error:
            raise OutputError(
                f"Can't write to {place}: {error.strerror}. Fix that, or choose another place."
            ) from error
        if not free:
            raise BusyError(
                f"Another scheduler holds the lock of {place}. Wait for it, or stop it with "
                "`blockpredict cancel` and its config."
            )
        yield


def _flock(descriptor: int, seconds: float = _PATIENCE_SECONDS) -> bool:
    """Take the kernel's lock. False if another process keeps it."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
