"""A run folder's paths, and the small records in it that say who is running."""

import os
import re
import shutil
import socket
import time
import uuid
from pathlib import Path

import psutil

from blockpredict.config import WorkersConfig
from blockpredict.errors import OutputError
from blockpredict.plans import Plan
from blockpredict.storage.files import replace_file
from blockpredict.storage.records import Record, read_record, write_record

# A scheduler that has not touched its announcement for so long is taken for dead.
SILENCE_SECONDS = 40.0
_STATE_NAME = re.compile(r"run-[0-9a-f]{32}")
_OWN_NAME = re.compile(
    rf"{_STATE_NAME.pattern}|(plan|session|server|progress)\.json|cancel|logs|journals|pieces|\..*"
)


class Session(Record):
    """The record of a running scheduler. It stays on disk until its cluster jobs have ended."""

    name: str  # also that of its cluster jobs
    launcher: str
    host: str
    pid: int
    pid_space: str  # a container has process ids of its own
    process_age: float  # from boot to its start, which tells it from a later one with that pid
    home: str | None = None  # the folder of the session's own files, if it is not this one

    @classmethod
    def of_this_process(cls, name: str, launcher: str) -> "Session":
        return cls(
            name=name,
            launcher=launcher,
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_space=_pid_space(),
            process_age=_process_age(psutil.Process()),
        )

    @property
    def is_here(self) -> bool:
        return (self.host, self.pid_space) == (socket.gethostname(), _pid_space())

    def process(self) -> psutil.Process | None:
        """Return the scheduler, if it is alive on this host."""
        try:
            found = psutil.Process(self.pid)
            same = abs(_process_age(found) - self.process_age) < 1.5
            return found if self.is_here and same and found.status() != "zombie" else None
        except psutil.Error:
            return None


def _pid_space() -> str:
    link = Path("/proc/self/ns/pid")
    return str(link.readlink()) if link.is_symlink() else ""


def _process_age(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def new_session_name() -> str:
    return f"blockpredict-{uuid.uuid4().hex[:12]}"


class Address(Record):
    """Where the blocks of one round are served."""

    host: str
    port: int
    secret: str
    round: int


class Announcement(Record):
    """The scheduler's heartbeat, rewritten every second."""

    session: str
    beat: int
    address: Address | None


def state_folder(plan: Plan) -> Path:
    """Return the folder of a run's records. Its name keeps them from passing for another run's."""
    return Path(plan.state_view or plan.config.run_folder / f"run-{plan.run_id}")


class RunFolder:
    """The folder with a job's plan and marks, and with the files of its session."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"
        self.plan_file = path / "plan.json"
        self.session_file = path / "session.json"
        self.server_file = path / "server.json"
        self.progress_file = path / "progress.json"
        self.cancel_file = path / "cancel"

    def journals(self, session: str) -> Path:
        return self.path / "journals" / session

    def round_file(self, session: str) -> Path:
        return self.journals(session) / "round.json"

    def workers_file(self, session: str) -> Path:
        return self.journals(session) / "workers.json"

    def check_usable(self) -> None:
        """Refuse a folder that holds files of the user's."""
        if self.path.is_dir() and not self.plan_file.exists():
            foreign = [e.name for e in self.path.iterdir() if not _OWN_NAME.fullmatch(e.name)]
            if foreign:
                raise OutputError(
                    f"run_dir is {self.path}, which holds other files, such as {min(foreign)}. "
                    "Give the run a new or empty folder."
                )

    def write_plan(self, plan: Plan) -> None:
        config = plan.config.model_copy(update={"workers": _without_shell(plan.config.workers)})
        text = plan.model_copy(update={"config": config}).to_json()
        replace_file(self.plan_file, text.encode(), private=plan.holds_credentials, durable=True)

    def forget_other_runs(self, plan: Plan) -> None:
        """Delete the marks of runs that `plan` has replaced."""
        for folder in self.path.iterdir():
            if _STATE_NAME.fullmatch(folder.name) and folder.name != f"run-{plan.run_id}":
                shutil.rmtree(folder, ignore_errors=True)

    def begin_session(self, session: str, workers: WorkersConfig) -> None:
        """Delete the files of earlier sessions, and make those of a new one."""
        for folder in self.journals(session).parent.glob("blockpredict-*"):
            shutil.rmtree(folder, ignore_errors=True)
        self.cancel_file.unlink(missing_ok=True)
        self.journals(session).mkdir(parents=True)
        self.logs.mkdir(exist_ok=True)
        write_record(self.workers_file(session), _without_shell(workers))

    def read_session(self) -> Session | None:
        return read_record(self.session_file, Session)

    def session_folder(self) -> "RunFolder":
        """Return the folder of the session that has this job: this one, unless it has several."""
        session = self.read_session()
        if session is None or session.home is None:
            return self
        other = RunFolder(Path(session.home))
        own = other.read_session()
        return other if own and own.name == session.name else self

    def last_beat(self) -> float | None:
        try:
            return self.session_folder().server_file.stat().st_mtime
        except OSError:
            return None

    def live_session(self) -> Session | None:
        """Return the session if its scheduler is alive. On another host, the heartbeat tells."""
        session, beat = self.read_session(), self.last_beat()
        if session is None or beat is None:
            return None
        alive = session.process() if session.is_here else time.time() - beat < SILENCE_SECONDS
        return session if alive else None


def _without_shell(workers: WorkersConfig) -> WorkersConfig:
    """Drop the shell lines, which may export secrets. Workers have no use for them."""
    return workers.model_copy(update={"setup": (), "prefix": (), "extra_args": ()})
