"""Workers as LSF jobs. Written from the manuals, and not tested on a real LSF."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import chain, pairwise

from blockpredict.config.quantities import parse_memory
from blockpredict.errors import ConfigError
from blockpredict.launchers.base import AllocationSpec, AllocationStatus, Launcher, cause_of_exit
from blockpredict.launchers.cluster_command import Reply, run_cluster_command
from blockpredict.launchers.job_script import limit_in_minutes, render_script, warning_in_seconds

_WAITING = {"PEND", "PROV", "WAIT", "PSUSP"}
_ENDED = {"DONE", "EXIT", "ZOMBI"}
_OUT_OF_MEMORY = re.compile(r"TERM_(MEMLIMIT|SWAP)")
# Leaves out the reasons, such as TERM_CWD_NOTEXIST, that would end the next job as well.
_INTERRUPTED = re.compile(
    r"TERM_(RUNLIMIT|CPULIMIT|DEADLINE|WINDOW|PREEMPT|LOAD|OWNER|ADMIN|FORCE_|BUCKET_KILL"
    r"|EXTERNAL_SIGNAL|REQUEUE_|RC\b|MC_RECALL|REMOVE_HUNG_JOB|ZOMBIE)"
)

# The reason for waiting comes last, because it may run over several lines.
_COLUMNS = "jobid job_name stat exit_code exit_reason pend_reason delimiter='|'"
_ROW = re.compile(r"^(\d+)\|(.*?)\|([A-Z]+)\|(.*?)\|(.*?)\|(.*)$", re.MULTILINE)
_NONE_FOUND = re.compile(r"is not found|No .*job found")
_ALREADY_ENDED = re.compile(r"already finished|No matching job|not found|being terminated")


class LsfLauncher(Launcher):
    """Submits, polls and cancels jobs with the commands of LSF 10.1."""

    programs = ("bsub", "bjobs", "bkill")

    def __init__(self, spec: AllocationSpec) -> None:
        _check_extra_args(spec.workers.extra_args)
        super().__init__(spec)
        # bjobs may show a new job late, and it must be possible to cancel it meanwhile.
        self._not_yet_listed: set[str] = set()

    def script(self, label: str) -> str:
        return render_script("lsf.sh", self._spec, label, self._submit_command())

    def submit(self, label: str, slot: int) -> str:
        self._spec.logs.mkdir(parents=True, exist_ok=True)
        reply = run_cluster_command([*chain(*self._submit_command())], self.script(label))
        if reply.exit_code:
            raise reply.error(advice="Check the requests under `workers`; `plan` shows them.")
        # Never id 0, which to bkill means all of the user's jobs.
        submitted = re.search(r"Job <([1-9]\d*)> is submitted", reply.stdout)
        if not submitted:
            raise reply.error("gave no job id", "Check `workers.extra_args`.")
        self._not_yet_listed.add(submitted[1])
        return submitted[1]

    def poll(self, ids: Collection[str]) -> dict[str, AllocationStatus]:
        asked = [job_id for job_id in ids if re.fullmatch(r"[1-9]\d*", job_id)]
        if not asked:
            return {}
        reply = _run_bjobs(*asked)
        # The exit code can't tell a forgotten job from a fault, but an answer for each id can.
        answered = {row[0] for row in _ROW.findall(reply.stdout)}
        answered.update(re.findall(r"Job <(\d+)> is not found", reply.stderr))
        if unanswered := [job_id for job_id in asked if job_id not in answered]:
            raise reply.error(f"gave no answer about job {unanswered[0]}")
        return self._read_jobs(reply)

    def cancel(self, ids: Collection[str]) -> None:
        if not ids:
            return
        # bkill ignores a name once it has ids, and LSF reuses ids: check whose they are.
        own = {*self.find(), *self._not_yet_listed}
        if live := [job_id for job_id in ids if job_id in own]:
            # bkill goes on to SIGKILL, which ends a frozen job too.
            run_cluster_command(["bkill", *live]).check(_ALREADY_ENDED)

    def find(self) -> list[str]:
        reply = _run_bjobs("-J", self._spec.name)  # without -u, only the user's own jobs
        reply.check(_NONE_FOUND)
        return [job_id for job_id, job in self._read_jobs(reply).items() if job.state != "ended"]

    def _read_jobs(self, reply: Reply) -> dict[str, AllocationStatus]:
        rows = _ROW.findall(reply.stdout)
        self._not_yet_listed.difference_update(row[0] for row in rows)
        return {job_id: _status(*rest) for job_id, name, *rest in rows if name == self._spec.name}

    def _submit_command(self) -> list[list[str]]:
        workers = self._spec.workers
        requests = [("-o", os.devnull), ("-n", str(workers.cpus)), ("-R", "span[hosts=1]")]
        if self._spec.gpus:
            # By default LSF lets jobs share a GPU, and a worker sizes its tiles to a whole one.
            requests.append(("-gpu", f"num={self._spec.gpus}:j_exclusive=yes"))
        if workers.memory:
            memory = f"{parse_memory(workers.memory)}MB"  # a bare number is in the site's unit
            requests += [("-R", f"rusage[mem={memory}]"), ("-M", memory)]
        if workers.time:
            minutes = limit_in_minutes(workers.time)
            requests.append(("-W", str(minutes)))
            # A one-minute job would be warned as it starts. LSF sends SIGUSR2 at the limit too.
            if minutes > 1 and "-W" not in workers.extra_args:
                warning = max(1, warning_in_seconds(workers.time) // 60)
                requests += [("-wa", "USR2"), ("-wt", str(warning))]
        if workers.queue:
            requests.append(("-q", workers.queue))
        if workers.account:
            requests.append(("-P", workers.account))
        groups = [
            ["bsub", "-J", self._spec.name, "-rn"],
            *([*request] for request in requests if not _is_replaced(*request, workers.extra_args)),
        ]
        return [*groups, list(workers.extra_args)] if workers.extra_args else groups


def _is_replaced(option: str, value: str, extra_args: Sequence[str]) -> bool:
    """Whether `extra_args` has a request of the same kind. `-R` options of other kinds add up."""
    resources = " ".join(text for flag, text in pairwise(extra_args) if flag == "-R")
    if option == "-R":
        same_kind = r"\bspan\[" if value.startswith("span") else r"\brusage\[[^]]*\bmem\s*="
        return bool(re.search(same_kind, resources))
    if option == "-gpu" and re.search(r"\brusage\[[^]]*\bngpus", resources):
        return True
    return option in extra_args or (option == "-o" and "-oo" in extra_args)


def _check_extra_args(extra_args: Collection[str]) -> None:
    for argument in extra_args:
        if argument.startswith("-J") and argument != "-Jd":
            raise ConfigError(
                f"`workers.extra_args` has `{argument}`, but a run finds its jobs by the name "
                "that it gives them. Remove it; `-Jd` can hold your own label."
            )


def _run_bjobs(*selection: str) -> Reply:
    return run_cluster_command(["bjobs", "-noheader", "-o", _COLUMNS, *selection])


def _status(state: str, *columns: str) -> AllocationStatus:
    exit_code, exit_reason, pend_reason = (
        "" if column.strip() == "-" else column.strip(" ;") for column in columns
    )
    if state in _WAITING:
        return AllocationStatus("pending", pend_reason or state)
    # A suspended job and one out of contact (UNKWN) count as running: either may come back.
    if state not in _ENDED:
        return AllocationStatus("running", "" if state == "RUN" else state)
    reason = exit_reason or (f"{state}, exit code {exit_code}" if exit_code else state)
    if _OUT_OF_MEMORY.search(exit_reason):
        return AllocationStatus("ended", reason, "memory")
    if state == "ZOMBI" or _INTERRUPTED.search(exit_reason):
        return AllocationStatus("ended", reason, "preempted")
    code = int(exit_code) if exit_code.isdecimal() else 0
    return AllocationStatus("ended", reason, cause_of_exit(code))
