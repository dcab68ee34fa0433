"""A worker that is started by hand."""

import os
import time
import uuid

from blockpredict.config import Config
from blockpredict.errors import RefusedError
from blockpredict.machine.devices import check_device, usable_cores
from blockpredict.planning.stored import Stored
from blockpredict.runfolder.folder import RunFolder, Session
from blockpredict.stages.marks import Marks
from blockpredict.worker.worker import Seat, Worker

# It may have been started beside a scheduler that is still planning.
_PATIENCE_SECONDS = 20.0


def join(config: Config) -> int:
    """Only the run folder and `workers.device` come from `config`. Gives the exit code."""
    folder = RunFolder(config.run_folder)
    check_device(config.workers.device)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (session := folder.live_session()):
        plan = Stored.read(config).intact_plan(config)
        if plan and Marks(folder, plan).is_complete():
            print("The run is already complete.")
            return 0
        if time.monotonic() > deadline:
            raise RefusedError(
                f"No scheduler is running in {folder.path}. Start `blockpredict run` first, with "
                "the same output and run_dir."
            )
        time.sleep(0.5)
    _check_open(session, folder)
    plan = folder.read_plan()
    assert plan
    seat = Seat(f"manual-{uuid.uuid4().hex[:8]}", "", config.workers.device, 0, 1, usable_cores())
    return Worker(folder, plan, session.name, seat).work()


def _check_open(session: Session, folder: RunFolder) -> None:
    if session.launcher == "serial":
        raise RefusedError(
            "This run is in one process, and takes no workers. Run it without --serial."
        )
    if not os.access(folder.server_file, os.R_OK):
        raise RefusedError(
            f"{folder.server_file} is another user's. Only a run's owner can join it."
        )
