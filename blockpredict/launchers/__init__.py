"""Launchers start workers: as local processes, or as SLURM or LSF jobs.

A launcher only submits, polls and cancels. `scheduler.worker_pool` decides when.
"""

import sys
from pathlib import Path

from blockpredict import tables
from blockpredict.config import WorkersConfig
from blockpredict.launchers.base import AllocationSpec, Launcher

# A container may hide the scheduler's interpreter, and bring one of its own.
_OWN_OR_ANY_PYTHON = 'if [ -x "$0" ]; then exec "$0" "$@"; else exec python3 "$@"; fi'


def allocation_spec(name: str, workers: WorkersConfig, run_folder: Path) -> AllocationSpec:
    """Describe a session's allocations, with the command that starts a worker in each."""
    # -P keeps files in the current folder from being imported in place of libraries.
    command = [sys.executable, "-P", "-m", "blockpredict.workers", name, str(run_folder)]
    if workers.prefix and workers.on_cluster:
        command = ["sh", "-c", _OWN_OR_ANY_PYTHON, *command]
    return AllocationSpec(name, workers, command, run_folder / "logs")


def make_launcher(spec: AllocationSpec) -> Launcher | None:
    """Return the configured launcher, or None if workers are started by hand."""
    if spec.workers.launcher == "none":
        return None
    kind: type[Launcher] = tables.load(tables.LAUNCHERS[spec.workers.launcher])
    return kind(spec)
