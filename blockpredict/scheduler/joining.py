"""A worker that is started by hand."""

import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from blockpredict.errors import RefusedError
from blockpredict.machine.devices import Slot, choose_device, usable_cores
from blockpredict.runfolder.folder import RunFolder, Session
from blockpredict.worker.worker import Worker

# It may have been started beside a scheduler that is still planning.
_PATIENCE_SECONDS = 20.0


def join(run_folder: Path, device: str, is_complete: Callable[[], bool]) -> int:
    """Work for the session that has this folder, and return the exit code."""
    folder = RunFolder(run_folder)
    choose_device(device)  # refuses one that is not here
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (session := folder.live_session()):
        if is_complete():
            print("The run is already complete.")
            return 0
        if time.monotonic() > deadline:
            raise RefusedError(
                f"No scheduler is running in {folder.path}. Start `blockpredict run` first, with "
                "the same output and run_dir, and wait until it has shown its plan."
            )
        time.sleep(0.5)
    _check_open(session, folder.session_folder())
    slot = Slot(device, threads=usable_cores())
    return Worker(
        folder.session_folder(), session.name, f"manual-{uuid.uuid4().hex[:8]}", "", slot
    ).work()


def _check_open(session: Session, folder: RunFolder) -> None:
    if session.launcher == "serial":
        raise RefusedError(
            "This run is in one process, and takes no workers. Run it without --serial."
        )
    if not os.access(folder.server_file, os.R_OK):
        raise RefusedError(
            f"{folder.server_file} is another user's. Only a run's owner can join it."
        )
