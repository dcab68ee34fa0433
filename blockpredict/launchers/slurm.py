"""Workers as SLURM jobs."""

import os
import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from blockpredict.errors import LauncherError
from blockpredict.launchers.base import AllocationSpec, AllocationStatus, Launcher, cause_of_exit
from blockpredict.launchers.cluster_command import run_cluster_command
from blockpredict.launchers.job_script import render_script
from blockpredict.launchers.slurm_requests import check_extra_args, requests

_WAITING = {
    "PENDING",
    "CONFIGURING",
    "EXPEDITING",
    "POWER_UP_NODE",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
_INTERRUPTED = {"CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
_ENDED = {"COMPLETED", "FAILED", "OUT_OF_MEMORY", "REVOKED", *_INTERRUPTED}

# A suffix with no width before it stops squeue from truncating a column to 20 characters.
_COLUMNS = "JobID:|,State:|,exit_code:|,Reason:|,Name:|"
_ROW = re.compile(r"^(\d+)\|(\w+)\|(.*?)\|(.*?)\|(.*)\|$", re.MULTILINE)
_ALREADY_ENDED = re.compile("Invalid job id|already completing or completed")
_REAL_TIME_SIGNALS = 32  # and above
_IO_ERROR = 53  # the low seven bits of ESLURMD_IO_ERROR, 4021


class SlurmLauncher(Launcher):
    """Submits, polls and cancels jobs with the commands of SLURM 22.05 or later."""

    programs = ("sbatch", "squeue", "scancel")

    def __init__(self, spec: AllocationSpec) -> None:
        check_extra_args(spec.workers.extra_args)
        super().__init__(spec)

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

    def poll(self, ids: Collection[str]) -> dict[str, AllocationStatus]:
        jobs = self._list_jobs() if ids else {}
        return {job_id: jobs[job_id] for job_id in ids if job_id in jobs}

    def cancel(self, ids: Collection[str]) -> None:
        try:
            live = [job_id for job_id, job in self.poll(ids).items() if job.state != "ended"]
        except LauncherError:
            live = list(ids)  # scancel may still work, and it checks the name itself
        # With no id, scancel would take every job that matches. It wakes a frozen one by itself.
        if live:
            run_cluster_command(["scancel", *self._own_jobs(), *live]).check(_ALREADY_ENDED)

    def find(self) -> list[str]:
        return [job_id for job_id, job in self._list_jobs().items() if job.state != "ended"]

    def _own_jobs(self) -> list[str]:
        return [f"--user={os.getuid()}", f"--name={self._spec.name}"]

    def _list_jobs(self) -> dict[str, AllocationStatus]:
        # By name, because squeue fails when it is asked for an id that it has forgotten.
        listing = ["--noheader", "--all", "--states=all", f"--Format={_COLUMNS}"]
        reply = run_cluster_command(["squeue", *self._own_jobs(), *listing])
        rows = _ROW.findall(reply.stdout)
        if reply.exit_code:
            raise reply.error()
        if len(rows) < sum("|" in line for line in reply.stdout.splitlines()):
            raise reply.error("listed jobs in an unknown form")
        return {
            job_id: _status(state, exit_code, reason)
            for job_id, state, exit_code, reason, name in rows
            if name == self._spec.name  # squeue ignores case
        }

    def _submit_command(self, label: str) -> list[list[str]]:
        # The last of a repeated option counts, so `extra_args` can't override these.
        log = _literal_pattern(self._spec.log_of(label).absolute())
        return [
            ["sbatch", "--parsable", "--export=ALL", "--no-requeue"],
            *requests(self._spec),
            ["--open-mode=append", f"--output={log}"],
            [f"--job-name={self._spec.name}"],
        ]


def _literal_pattern(path: Path) -> str:
    """Escape a log's path. SLURM expands `%j` and the like, unless the path has a backslash."""
    text = str(path)
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _status(state: str, exit_code: str, reason: str) -> AllocationStatus:
    if state in _WAITING:
        return AllocationStatus("pending", state if reason == "None" else reason)
    # COMPLETING hides how the job ended, so it counts as running. So does any unknown state.
    if state not in _ENDED:
        return AllocationStatus("running", "" if state == "RUNNING" else state)
    if state == "OUT_OF_MEMORY" or reason == "OutOfMemory":
        return AllocationStatus("ended", state, "memory")
    if state == "FAILED":
        return _failure(exit_code, reason)
    return AllocationStatus("ended", state, "preempted" if state in _INTERRUPTED else "exit")


def _failure(exit_code: str, reason: str) -> AllocationStatus:
    code, signal = _code_and_signal(exit_code)
    if signal == _IO_ERROR:
        return AllocationStatus("ended", "FAILED, its log could not be opened on the node")
    # SLURM's own error numbers, from 4000 up, look like real-time signals.
    if 0 < signal < _REAL_TIME_SIGNALS:
        return AllocationStatus(
            "ended", f"FAILED, killed by signal {signal}", cause_of_exit(-signal)
        )
    if code:
        return AllocationStatus("ended", f"FAILED, exit code {code}", cause_of_exit(code))
    return AllocationStatus("ended", f"FAILED, {reason} ({exit_code})")


def _code_and_signal(exit_code: str) -> tuple[int, int]:
    """Read squeue's `exit_code`: `3:0` in current versions, and a wait(2) status in 22.05."""
    if pair := re.fullmatch(r"(\d+):(\d+)", exit_code):
        return int(pair[1]), int(pair[2])
    status = int(exit_code) if exit_code.isdecimal() else 0
    signal = status & 0x7F
    return (0, signal) if signal else (status >> 8 & 0xFF, 0)
