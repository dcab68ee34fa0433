"""Workers as SLURM jobs."""

import os
import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import ClassVar

from blockpredict.errors import ConfigError
from blockpredict.launchers.base import JobSpec, JobStatus
from blockpredict.launchers.cluster_command import run_cluster_command
from blockpredict.launchers.job_script import limit_in_minutes, render_script, warning_in_seconds
from blockpredict.quantities import parse_memory

_WAITING = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
_INTERRUPTED = {"CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
_ENDED = {"COMPLETED", "FAILED", "OUT_OF_MEMORY", "REVOKED", *_INTERRUPTED}

# A suffix with no width before it lifts the cut at 20 characters.
_COLUMNS = "JobID:|,State:|,exit_code:|,Reason:|,Name:|"
_ROW = re.compile(r"^(\d+)\|(\w+)\|(\d+)\|(.*?)\|(.*)\|$", re.MULTILINE)
_ALREADY_ENDED = re.compile("Invalid job id|already completing or completed")


class SlurmLauncher:
    programs: ClassVar[tuple[str, ...]] = ("sbatch", "squeue", "scancel")

    def __init__(self, spec: JobSpec) -> None:
        _check_extra_args(spec.workers.extra_args)
        self._spec = spec

    def script(self, label: str) -> str:
        return render_script("slurm.sh", self._spec, label, self._submit_command(label))

    def submit(self, label: str, slot: int) -> str:
        self._spec.logs.mkdir(parents=True, exist_ok=True)
        reply = run_cluster_command([*chain(*self._submit_command(label))], self.script(label))
        if reply.exit_code:
            raise reply.error(advice="Check the requests under `workers`; `plan` shows them.")
        submitted = re.search(r"^(\d+)(?:;\S+)?$", reply.stdout, re.MULTILINE)
        if not submitted:
            raise reply.error("gave no job id", "Check `workers.extra_args`.")
        return submitted[1]

    def poll(self, job_ids: Collection[str]) -> dict[str, JobStatus]:
        jobs = self._list_jobs() if job_ids else {}
        return {job_id: jobs[job_id] for job_id in job_ids if job_id in jobs}

    def cancel(self, job_ids: Collection[str]) -> None:
        live = [job_id for job_id, job in self.poll(job_ids).items() if job.state != "ended"]
        # With no id, scancel would take every job that matches. It wakes a frozen one by itself.
        if live:
            run_cluster_command(["scancel", *self._own_jobs(), *live]).check(_ALREADY_ENDED)

    def find(self) -> list[str]:
        return [job_id for job_id, job in self._list_jobs().items() if job.state != "ended"]

    def _own_jobs(self) -> list[str]:
        return [f"--user={os.getuid()}", f"--name={self._spec.name}"]

    def _list_jobs(self) -> dict[str, JobStatus]:
        # By name, because squeue fails when it is asked for an id that it has forgotten.
        listing = ["--noheader", "--all", "--states=all", f"--Format={_COLUMNS}"]
        reply = run_cluster_command(["squeue", *self._own_jobs(), *listing])
        rows = _ROW.findall(reply.stdout)
        if reply.exit_code:
            raise reply.error()
        if len(rows) < sum("|" in line for line in reply.stdout.splitlines()):
            raise reply.error("listed jobs in an unknown form")
        return {
            job_id: _status(state, int(wait_status), reason)
            for job_id, state, wait_status, reason, name in rows
            if name == self._spec.name  # squeue ignores case
        }

    def _submit_command(self, label: str) -> list[list[str]]:
        workers = self._spec.workers
        resources = ["--nodes=1", "--ntasks=1", f"--cpus-per-task={workers.cpus}"]
        if workers.gpus:
            resources.append(f"--gres=gpu:{workers.gpus}")
        if workers.memory:
            resources.append(f"--mem={parse_memory(workers.memory)}M")
        groups = [["sbatch", "--parsable", "--export=ALL", "--no-requeue"], resources]
        if workers.time:
            warning = f"--signal=B:USR2@{warning_in_seconds(workers.time)}"
            groups.append([f"--time={limit_in_minutes(workers.time)}", warning])
        if workers.queue:
            groups.append([f"--partition={workers.queue}"])
        if workers.account:
            groups.append([f"--account={workers.account}"])
        if workers.extra_args:
            groups.append(list(workers.extra_args))
        # The last of a repeated option counts, so these hold whatever came before.
        log = _literal_pattern(self._spec.log_of(label).absolute())
        return [
            *groups,
            ["--open-mode=append", f"--output={log}"],
            [f"--job-name={self._spec.name}"],
        ]


def _check_extra_args(extra_args: Collection[str]) -> None:
    for argument in extra_args:
        if re.match(r"-J|--job", argument):
            raise ConfigError(
                f"`workers.extra_args` has `{argument}`, but a run finds its jobs by the name "
                "that it gives them. Remove it; `--comment` can carry a text of your own."
            )
        if re.match(r"-M|--clusters?(=|$)", argument):
            raise ConfigError(
                f"`workers.extra_args` has `{argument}`, which sends jobs where `squeue` would "
                "not look. Remove it, and name the cluster in the variable SLURM_CLUSTERS."
            )


def _literal_pattern(path: Path) -> str:
    """SLURM expands `%j` and the like in a log's path, unless that has a backslash anywhere."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _status(state: str, wait_status: int, reason: str) -> JobStatus:
    if state in _WAITING:
        return JobStatus("pending", state if reason == "None" else reason)
    # Also COMPLETING, which hides how the job ended, and any state of a later SLURM.
    if state not in _ENDED:
        return JobStatus("running", "" if state == "RUNNING" else state)
    out_of_memory = state == "OUT_OF_MEMORY" or reason == "OutOfMemory"
    return JobStatus(
        "ended",
        _describe_failure(wait_status, reason) if state == "FAILED" else state,
        out_of_memory=out_of_memory,
        interrupted=state in _INTERRUPTED and not out_of_memory,
    )


def _describe_failure(wait_status: int, reason: str) -> str:
    exit_code, signal = divmod(wait_status, 256)
    # Values beyond those of wait(2) are SLURM's own error numbers.
    if signal and not exit_code:
        return f"FAILED, killed by signal {signal & 0x7F}"
    if exit_code and not signal:
        return f"FAILED, exit code {exit_code}"
    return f"FAILED, {reason}"
