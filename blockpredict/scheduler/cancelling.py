"""Ending a run from outside, and the allocations that a killed scheduler left."""

import contextlib
import os
import pwd
import time
from pathlib import Path

from blockpredict.config import WorkersConfig
from blockpredict.errors import LauncherError, RefusedError
from blockpredict.launchers import allocation_spec, make_launcher
from blockpredict.launchers.base import Launcher
from blockpredict.runfolder.folder import RunFolder, Session
from blockpredict.scheduler.worker_pool import end_allocations

_PATIENCE_SECONDS = 30.0


def end_leftover_allocations(folder: RunFolder, ended: set[str] | None = None) -> int:
    """End the allocations of the recorded session, and return their number.

    `ended` collects the sessions that are dealt with, since many jobs may name the same one.
    """
    session = folder.read_session()
    if session is None:
        return 0
    # Workers that no launcher can reach leave when they miss the announcement.
    folder.server_file.unlink(missing_ok=True)
    ended = set() if ended is None else ended
    count = 0 if session.name in ended else _end_allocations_of(session, folder)
    ended.add(session.name)
    folder.session_file.unlink(missing_ok=True)
    return count


def cancel_run(run_folder: Path) -> str:
    """Stop the session that has this folder, and end its allocations. Returns a message."""
    folder = RunFolder(run_folder).session_folder()
    try:
        return _cancel(folder)
    except OSError as error:
        raise RefusedError(
            f"Can't cancel the run in {folder.path}: {error.strerror}. "
            f"Ask {_colleague(folder) or 'the owner of that folder'} to run `blockpredict cancel`."
        ) from error


def _cancel(folder: RunFolder) -> str:
    # `live_session` would take a record that we may not read for no run at all.
    with contextlib.suppress(FileNotFoundError):
        folder.session_file.read_bytes()
    session = folder.live_session()
    if session:
        folder.cancel_file.touch()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while folder.live_session() == session and time.monotonic() < deadline:
            time.sleep(0.1)
        if folder.live_session() == session:
            count = _end_allocations_of(session, folder)
            return (
                f"Ended {count} job(s). The scheduler (process {session.pid} on {session.host}) "
                "has not answered; it stops as soon as it does."
            )
    count = 0
    if not folder.live_session():
        _refuse_colleagues_allocations(folder)
        count = end_leftover_allocations(folder)
    if session:
        return "The run is stopped, and none of its jobs is left. `run` resumes it."
    return f"No scheduler is running. Ended {count} job(s) that were left over."


def _refuse_colleagues_allocations(folder: RunFolder) -> None:
    """Refuse if another user may have allocations left, which our launcher can't see."""
    session, colleague = folder.read_session(), _colleague(folder)
    launcher = _launcher_of(session, folder) if session else None
    # Some mounts show another owner for our own files, so our own allocations overrule that.
    if session and colleague and launcher and not launcher.find():
        raise RefusedError(
            f"No scheduler is running, but {colleague} may have jobs named {session.name} left. "
            "Only their owner can end them, with `blockpredict cancel`."
        )


def _colleague(folder: RunFolder) -> str | None:
    """The user who started the recorded session, if that is known and is someone else."""
    try:
        owner = folder.session_file.stat().st_uid
    except OSError:
        return None
    if owner == os.getuid():
        return None
    try:
        return pwd.getpwuid(owner).pw_name
    except KeyError:
        return f"user {owner}"


def _launcher_of(session: Session, folder: RunFolder) -> Launcher | None:
    kind = "none" if session.launcher == "serial" else session.launcher
    workers = WorkersConfig.model_validate({"launcher": kind})
    return make_launcher(allocation_spec(session.name, workers, folder.path))


def _end_allocations_of(session: Session, folder: RunFolder) -> int:
    launcher = _launcher_of(session, folder)
    if launcher is None:
        return 0
    try:
        found = launcher.find()
        end_allocations(launcher, found)
    except LauncherError as error:
        raise LauncherError(
            f"An earlier run may have left {session.launcher} jobs named {session.name}. {error}\n"
            f"If you know that none is left, delete {folder.session_file}."
        ) from error
    return len(found)
