"""Launchers start workers: as local processes, or as SLURM or LSF jobs.

A launcher only submits, polls and cancels. `scheduler.fleet` decides when.
"""

import shutil
import sys
from pathlib import Path

from blockpredict.config import WorkersConfig
from blockpredict.errors import ConfigError
from blockpredict.launchers.base import JobSpec, Launcher
from blockpredict.launchers.local import LocalLauncher
from blockpredict.launchers.lsf import LsfLauncher
from blockpredict.launchers.slurm import SlurmLauncher

CLUSTERS: dict[str, type[SlurmLauncher | LsfLauncher]] = {
    "slurm": SlurmLauncher,
    "lsf": LsfLauncher,
}
# A container may hide the scheduler's interpreter, and bring one of its own.
_OWN_OR_ANY_PYTHON = 'if [ -x "$0" ]; then exec "$0" "$@"; else exec python3 "$@"; fi'


def job_spec(name: str, workers: WorkersConfig, run_folder: Path) -> JobSpec:
    """Describe a run's jobs, with the command that starts a worker in each."""
    # -P keeps files in the job's folder from being imported in place of libraries.
    command = [sys.executable, "-P", "-m", "blockpredict.workers", name, str(run_folder)]
    if workers.prefix and workers.on_cluster:
        command = ["sh", "-c", _OWN_OR_ANY_PYTHON, *command]
    return JobSpec(name, workers, command, run_folder / "logs")


def make_launcher(spec: JobSpec) -> Launcher | None:
    """Return the configured launcher, or None if workers are started by hand."""
    kind = spec.workers.launcher
    if kind == "none":
        return None
    return LocalLauncher(spec) if kind == "local" else CLUSTERS[kind](spec)


def check_launcher(workers: WorkersConfig) -> None:
    """Refuse a cluster launcher whose commands are not on the PATH."""
    programs = CLUSTERS[workers.launcher].programs if workers.on_cluster else ()
    if missing := [program for program in programs if not shutil.which(program)]:
        raise ConfigError(
            f"workers.launcher is {workers.launcher}, but `{missing[0]}` is not on the PATH. "
            "Start the run on a host that can submit jobs, or set workers.launcher to local."
        )
