"""Ending a run from outside, and the jobs that a killed scheduler left."""

import time

from blockpredict.config import Config, WorkersConfig
from blockpredict.errors import LauncherError
from blockpredict.fleet import end_jobs
from blockpredict.launchers import job_spec, make_launcher
from blockpredict.scheduling.run_folder import RunFolder, Session

_PATIENCE_SECONDS = 30.0


def end_leftover_jobs(folder: RunFolder) -> int:
    """Of the recorded session, whatever the config says now. Gives their number."""
    session = folder.read_session()
    if session is None:
        return 0
    # Workers that no launcher can reach leave when they miss the announcement.
    folder.server_file.unlink(missing_ok=True)
    count = _end_jobs_of(session, folder)
    folder.session_file.unlink(missing_ok=True)
    return count


def cancel_run(config: Config) -> str:
    """Gives what was done, for people."""
    folder = RunFolder(config.run_folder)
    session = folder.live_session()
    if session:
        folder.cancel_file.touch()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while folder.live_session() == session and time.monotonic() < deadline:
            time.sleep(0.1)
        if folder.live_session() == session:
            count = _end_jobs_of(session, folder)
            return (
                f"Ended {count} job(s). The scheduler (process {session.pid} on {session.host}) "
                "has not answered; it stops as soon as it does."
            )
    count = 0 if folder.live_session() else end_leftover_jobs(folder)
    if session:
        return "The run is stopped, and none of its jobs is left. `run` resumes it."
    return f"No scheduler is running. Ended {count} job(s) that were left over."


def _end_jobs_of(session: Session, folder: RunFolder) -> int:
    kind = "none" if session.launcher == "serial" else session.launcher
    workers = WorkersConfig.model_validate({"launcher": kind})
    launcher = make_launcher(job_spec(session.name, workers, folder.path))
    if launcher is None:
        return 0
    try:
        found = launcher.find()
        end_jobs(launcher, found)
    except LauncherError as error:
        raise LauncherError(
            f"An earlier run may have left {kind} jobs named {session.name}. {error}\n"
            f"If you know that none is left, delete {folder.session_file}."
        ) from error
    return len(found)
