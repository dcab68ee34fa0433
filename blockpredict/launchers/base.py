"""The interface that every launcher implements, and the values that it takes and returns.

An allocation is what a launcher starts: a cluster's job, or a local process. It runs one worker, or
one on each of its GPUs. Messages call it a job, as clusters do.
"""

import contextlib
import shutil
import signal
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from blockpredict.config import ModelConfig, WorkersConfig
from blockpredict.errors import ConfigError

Cause = Literal[
    "exit",  # by itself, or by a crash
    "killed",  # by SIGKILL, which may be the kernel's answer to a lack of memory
    "timeout",  # a block took too long
    "memory",  # the cluster says that it ran out
    "preempted",  # from outside, through no fault of its own: also wall time, a cancel, a lost node
]

_WATCHDOG_EXIT_CODE = 87  # daisy's
_SHELL_SIGNAL_BASE = 128


@dataclass(frozen=True)
class AllocationSpec:
    """The name, settings, command and log folder that all allocations of one session share."""

    name: str  # unique to the session; letters, digits and dashes
    workers: WorkersConfig
    command: Sequence[str]  # starts the worker, once the allocation's label is appended
    logs: Path

    @property
    def gpus(self) -> int:
        """How many GPUs to ask for. With `device: cpu`, none unless `gpus` is given."""
        workers = self.workers
        unwanted = workers.device == "cpu" and "gpus" not in workers.model_fields_set
        return 0 if unwanted else workers.gpus

    def log_of(self, label: str) -> Path:
        return self.logs / f"{label}.log"


@dataclass(frozen=True)
class AllocationStatus:
    """The state of one allocation, as its launcher reports it."""

    state: Literal["pending", "running", "ended"]
    reason: str = ""  # for the user: the cluster's words for why it waits, or how it ended
    cause: Cause = "exit"  # of its end


def cause_of_exit(code: int) -> Cause:
    """Return what an exit code says of a worker's end. A signal is negative, as in subprocess."""
    if code in (-signal.SIGKILL, _SHELL_SIGNAL_BASE + signal.SIGKILL):
        return "killed"
    return "timeout" if code == _WATCHDOG_EXIT_CODE else "exit"


class Launcher(ABC):
    """Starts, polls and cancels the allocations of one session. It is a row of `tables.LAUNCHERS`.

    Each abstract method raises `LauncherError`, with the cluster's message, if it fails or times
    out.
    """

    is_remote: ClassVar[bool] = True  # workers run on other hosts, with the resources they request
    programs: ClassVar[tuple[str, ...]] = ()  # that it runs

    def __init__(self, spec: AllocationSpec) -> None:
        """Refuse the settings that it can't follow. `plan` makes one too, on any host."""
        self._spec = spec

    @abstractmethod
    def submit(self, label: str, slot: int) -> str:
        """Start one allocation and return its id. `slot` counts from 0 to `workers.count`."""

    @abstractmethod
    def poll(self, ids: Collection[str]) -> dict[str, AllocationStatus]:
        """Return the statuses, from one query. Ids that the cluster doesn't know are left out."""

    @abstractmethod
    def cancel(self, ids: Collection[str]) -> None:
        """End these allocations, frozen ones too. One that has already ended is no error."""

    @abstractmethod
    def find(self) -> list[str]:
        """List this user's queued or running allocations of the session, whoever submitted them."""

    def check(self) -> None:
        """Refuse if this host can't submit."""
        if missing := [program for program in self.programs if not shutil.which(program)]:
            raise ConfigError(
                f"workers.launcher is {self._spec.workers.launcher}, but `{missing[0]}` is not on "
                "the PATH. Start the run on a host that can submit jobs, or set workers.launcher "
                "to local."
            )

    def script(self, label: str) -> str | None:
        """Return the script that `submit` would hand in, if there is one, for `plan` to show."""
        return None

    def prestart(self, model: ModelConfig | None) -> contextlib.AbstractContextManager[None]:
        """Get workers ready while the scheduler plans. Leaving the context ends the unused ones."""
        return contextlib.nullcontext()
