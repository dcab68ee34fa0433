"""The interface that every launcher implements, and the values that it takes and returns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from blockpredict.config import WorkersConfig


@dataclass(frozen=True)
class JobSpec:
    """The name, settings, command and log folder that all jobs of one run share."""

    name: str  # unique to the run; letters, digits and dashes
    workers: WorkersConfig
    command: Sequence[str]  # starts the worker, once the job's label is appended
    logs: Path

    @property
    def gpus(self) -> int:
        """How many GPUs a job asks for. With `device: cpu`, none unless `gpus` is given."""
        workers = self.workers
        unwanted = workers.device == "cpu" and "gpus" not in workers.model_fields_set
        return 0 if unwanted else workers.gpus

    def log_of(self, label: str) -> Path:
        return self.logs / f"{label}.log"


@dataclass(frozen=True)
class JobStatus:
    """The state of one job, as its launcher reports it."""

    state: Literal["pending", "running", "ended"]
    reason: str = ""  # the cluster's words for why it waits, or how it ended
    out_of_memory: bool = False
    interrupted: bool = False  # ended from outside: wall time, preemption, cancelled, node lost


class Launcher(Protocol):
    """Starts, polls and cancels the jobs of one run.

    Each method raises `LauncherError`, with the cluster's message, if it fails or times out.
    """

    def submit(self, label: str, slot: int) -> str:
        """Start one job and return its id. `slot` counts from 0 to `workers.count`."""

    def poll(self, job_ids: Collection[str]) -> dict[str, JobStatus]:
        """Return the jobs' statuses, from one query. Jobs unknown to the cluster are left out."""

    def cancel(self, job_ids: Collection[str]) -> None:
        """End these jobs, frozen ones too. One that has already ended is no error."""

    def find(self) -> list[str]:
        """List this user's queued or running jobs with the run's name, from any session."""
