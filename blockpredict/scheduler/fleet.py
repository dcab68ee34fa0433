"""Keeping the right number of cluster jobs alive: one policy for every launcher.

In this file a job is a cluster job, or a local process that takes its place.
"""

import itertools
import math
import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from blockpredict.config import BlocksConfig
from blockpredict.config.quantities import format_duration
from blockpredict.errors import LauncherError, StopRunError
from blockpredict.launchers.base import JobSpec, JobStatus, Launcher
from blockpredict.machine.devices import job_count, workers_per_job
from blockpredict.scheduler.roster import Roster, WorkerState

# A slot, the place of one job, closes after three faults or six deaths. A done block resets it.
_MOST_FAILURES = 12
_FAILURE_WEIGHTS = {"fault": 4, "death": 2}
_MOST_FAULTS_WITH_NO_WORKER = 12
_SUBMITS_AT_ONCE = 8
_FASTEST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 1.0, 30.0
_REOPEN_SECONDS = 1800.0
_START_SECONDS = 600.0
_LEAST_SILENCE_SECONDS = 20.0
_UNLISTED_SECONDS = 60.0
_IDLE_SECONDS = 15.0
# How long polls may fail: long enough for a controller to restart, and longer while work goes on.
_OUTAGE_SECONDS, _OUTAGE_SECONDS_AT_WORK = 300.0, 3600.0
_LONG_PENDING_SECONDS = 20.0
_TIMEOUT_EXIT = re.compile(r"exit code 87\b")  # of daisy's watchdog
_KILLED = re.compile(r"signal 9\b|exit code 137\b")


@dataclass
class _ClusterJob:
    """A submitted job that has not been seen to end."""

    id: str
    label: str
    slot: int
    status: JobStatus = field(default_factory=lambda: JobStatus("pending"))
    since: float = field(default_factory=lambda: time.monotonic())  # in this state
    listed: float = field(default_factory=lambda: time.monotonic())
    polls: int = 0
    uncancelled_since: float | None = None


class Fleet:
    """Submits jobs, replaces those that end, and stops the run when that no longer helps."""

    def __init__(self, spec: JobSpec, launcher: Launcher, roster: Roster) -> None:
        self._spec, self._launcher, self._roster = spec, launcher, roster
        self.blocks = BlocksConfig()  # of the round being served, for its timeout
        self._jobs: dict[str, _ClusterJob] = {}
        self._failures = [0] * job_count(spec.workers)
        self._numbers = itertools.count(1)
        self._tries = 0
        self._faults: float = 0
        self._ends = 0  # both since the last block had a result
        self._last_end = ""
        self._poll_seconds = self._submit_at = 0.0
        self._polled = self._reopened = time.monotonic()
        self._outage_began: float | None = None
        self._leaving: set[str] = set()
        self._told: set[str] = set()

    @property
    def pending(self) -> dict[str, int]:
        """The number of waiting jobs, by the cluster's reason."""
        waiting = (job.status for job in self._jobs.values() if job.status.state == "pending")
        return dict(Counter(status.reason or "just submitted" for status in waiting))

    def poll(self) -> dict[str, JobStatus]:
        """Ask about the jobs, if it is time.

        Read the journals before `judge`, so that a job's last report is known by then.
        """
        now = time.monotonic()
        leaving = {
            worker.name
            for job in self._jobs.values()
            for worker in self._workers(job)
            if worker.gone or worker.interrupted
        }
        if leaving - self._leaving:
            self.hurry()
        self._leaving = leaving
        if now < self._polled + self._poll_seconds or not self._jobs:
            return {}
        self._polled = now
        self._poll_seconds = min(self._poll_seconds * 1.3, _SLOWEST_POLL_SECONDS)
        try:
            statuses = self._launcher.poll(list(self._jobs))
        except LauncherError as error:
            self._poll_failed(error, now)
            return {}
        self._outage_began = None
        for job in self._jobs.values():
            job.polls = 0 if job.id in statuses else job.polls + 1
            job.listed = now if job.id in statuses else job.listed
            left = self._workers(job) and all(worker.gone for worker in self._workers(job))
            if job.polls and (left or (job.polls >= 3 and now - job.listed > _UNLISTED_SECONDS)):
                statuses[job.id] = JobStatus("ended", "no longer known to the cluster")
        return statuses

    def hurry(self) -> None:
        """Poll soon, since something has happened to a worker."""
        self._poll_seconds = _FASTEST_POLL_SECONDS if self._spec.workers.on_cluster else 0

    def judge(self, statuses: dict[str, JobStatus]) -> None:
        """Take note of what a poll has returned."""
        if self._tries != self._roster.tries:
            self._tries, self._faults, self._ends = self._roster.tries, 0, 0
            self._reopen_slots()
        for job_id, status in statuses.items():
            job = self._jobs[job_id]
            job.since = job.since if status.state == job.status.state else time.monotonic()
            job.status = status
            if status.state == "ended":
                self._note_end(job)

    def tend(self, statuses: dict[str, JobStatus], blocks_left: int) -> None:
        """Judge a poll, and then cancel and submit jobs to suit the blocks that are left."""
        self.judge(statuses)
        self._end_frozen()
        wanted = math.ceil(blocks_left / workers_per_job(self._spec.workers))
        self._cancel_surplus(len(self._jobs) - wanted)
        if blocks_left and self._may_submit():
            self._submit(wanted - len(self._jobs))
        for job in self._jobs.values():
            waited = time.monotonic() - job.since
            if job.status.state == "pending" and waited > _LONG_PENDING_SECONDS:
                reason = job.status.reason or "none given"
                self._tell_once(reason, f"Jobs are waiting in the queue. Its reason: {reason}")

    def job_ids(self) -> list[str]:
        return list(self._jobs)

    def _poll_failed(self, error: LauncherError, now: float) -> None:
        """Stop the run once polls have failed for too long, since no lost job is replaced."""
        if self._outage_began is None:
            self._outage_began = now
        lasted = now - self._outage_began
        if lasted > (_OUTAGE_SECONDS_AT_WORK if self._is_at_work() else _OUTAGE_SECONDS):
            raise StopRunError(
                f"Asking about the jobs has failed for {format_duration(lasted)}. {error}\n"
                "Once the cluster answers, the same command resumes the run."
            ) from error
        self._tell_once("poll", f"Asking about the jobs failed; they count as alive. {error}")

    def _is_at_work(self) -> bool:
        return any(worker.ready and worker.is_live for worker in self._roster.workers.values())

    def _workers(self, job: _ClusterJob) -> list[WorkerState]:
        names = [job.label, *(f"{job.label}-gpu{n}" for n in range(self._spec.workers.gpus))]
        return [self._roster.workers[name] for name in names if name in self._roster.workers]

    def _note_end(self, job: _ClusterJob, frozen: str = "") -> None:
        del self._jobs[job.id]
        workers, status = self._workers(job), job.status
        cause = frozen or self._cause(status)
        for worker in workers:
            worker.gone, worker.death = True, cause
            worker.interrupted |= status.interrupted
        blamed = [worker for worker in workers if self._roster.lose(worker)]
        if any(worker.done for worker in workers):
            self._failures[job.slot] = 0
        self._ends += 1
        self.hurry()
        fault = next((worker.fault for worker in workers if worker.fault), "")
        log = self._spec.log_of(job.label)
        self._last_end = f"Job {job.id} ended: {fault or cause}\n{_tail(log, quote=not fault)}"
        interrupted = status.interrupted or (bool(workers) and all(w.interrupted for w in workers))
        if interrupted and not (fault or frozen or status.out_of_memory):
            return
        if not fault:
            self._roster.notes.append(f"Job {job.id} ended: {cause} (log: {log})")
        started = any(worker.ready for worker in workers) or _KILLED.search(status.reason)
        if not blamed:
            self._count_failure(job.slot, "fault" if fault or not started else "death")

    def _cause(self, status: JobStatus) -> str:
        memory = "Raise workers.memory" if self._spec.workers.on_cluster else "Lower workers.count"
        advice = f"{memory}, or lower blocks.shape."
        if status.out_of_memory:
            return f"it ran out of memory ({status.reason}). {advice}"
        if _KILLED.search(status.reason):
            return f"{status.reason}, as happens when it runs out of memory. If so: {advice}"
        if _TIMEOUT_EXIT.search(status.reason):
            timeout = self.blocks.timeout or "which was left at its default"
            return f"a block took longer than blocks.timeout, {timeout}."
        return status.reason

    def _count_failure(self, slot: int, kind: str) -> None:
        self._failures[slot] += _FAILURE_WEIGHTS[kind]
        self._faults += kind == "fault"

    def _reopen_slots(self) -> None:
        """Give each closed slot one more try now and then, since an outage may be over."""
        if time.monotonic() - self._reopened > _REOPEN_SECONDS:
            self._reopened = time.monotonic()
            self._failures = [min(count, _MOST_FAILURES - 1) for count in self._failures]

    def _end_frozen(self) -> None:
        now, timeout = time.monotonic(), self.blocks.timeout_seconds
        for job in list(self._jobs.values()):
            workers = [worker for worker in self._workers(job) if not worker.gone]
            silence = max((now - worker.last_heard for worker in workers), default=0)
            starting = job.status.state == "running" and not any(
                w.ready for w in self._workers(job)
            )
            if silence > max(timeout, _LEAST_SILENCE_SECONDS):
                cause = f"it froze, and was killed after {format_duration(silence)} of silence"
            elif starting and now - job.since > max(timeout, _START_SECONDS):
                cause = f"it had not started after {format_duration(now - job.since)}"
            else:
                continue
            if self._cancel([job]):
                self._note_end(job, f"{cause} (see blocks.timeout)")
                continue
            job.uncancelled_since = job.uncancelled_since or now
            if now - job.uncancelled_since > _OUTAGE_SECONDS and not self._is_at_work():
                raise StopRunError(
                    f"Job {job.id} is stuck, and cancelling it keeps failing. End it by hand; the "
                    "same command then resumes the run."
                )

    def _cancel_surplus(self, count: int) -> None:
        """Cancel jobs in the queue first, then those that have had nothing to do for a while."""
        if count <= 0:
            return
        now, jobs = time.monotonic(), self._jobs.values()
        waiting = [j for j in jobs if j.status.state == "pending" and not self._workers(j)]
        idle = [
            job
            for job in jobs
            if (workers := self._workers(job))
            and all(not w.held and now - w.last_busy > _IDLE_SECONDS for w in workers)
        ]
        surplus = [*waiting[::-1], *idle][:count]
        for job in surplus if surplus and self._cancel(surplus) else ():
            del self._jobs[job.id]
            for worker in self._workers(job):
                worker.gone = worker.interrupted = True

    def _cancel(self, jobs: Iterable[_ClusterJob]) -> bool:
        try:
            self._launcher.cancel([job.id for job in jobs])
        except LauncherError as error:
            self._tell_once("cancel", f"Cancelling a job failed, and will be tried again. {error}")
            return False
        return True

    def _may_submit(self) -> bool:
        """Whether to submit more. If not, it raises once no job is still starting."""
        if self._is_at_work():
            return True
        slots = len(self._failures)
        closed = min(self._failures) >= _MOST_FAILURES
        if closed or self._faults >= min(3 * slots, _MOST_FAULTS_WITH_NO_WORKER):
            if any(job.status.state == "running" for job in self._jobs.values()):
                return False
            raise StopRunError(f"Workers keep failing. {self._last_end}")
        if self._ends >= 12 + 2 * slots:
            raise StopRunError(
                f"{self._ends} jobs in a row ended before they finished a block. Raise "
                f"workers.time, or start again with a smaller blocks.shape. {self._last_end}"
            )
        return True

    def _submit(self, count: int) -> None:
        taken = {job.slot for job in self._jobs.values()}
        free = [s for s, n in enumerate(self._failures) if n < _MOST_FAILURES and s not in taken]
        # The least suspect slot first: on a local machine a slot is a GPU.
        for slot in sorted(free, key=self._failures.__getitem__)[
            : min(max(count, 0), _SUBMITS_AT_ONCE)
        ]:
            if time.monotonic() < self._submit_at:
                return
            label = f"{self._spec.name.rpartition('-')[2]}-{next(self._numbers)}"
            try:
                job_id = self._launcher.submit(label, slot)
            except LauncherError as error:
                self._refused(error)
                return
            self._jobs[job_id] = _ClusterJob(job_id, label, slot)
            self.hurry()

    def _refused(self, error: LauncherError) -> None:
        """Wait after a refusal. With jobs or done blocks, it is a quota or a passing outage."""
        self._last_end = str(error)
        self._tell_once(str(error), f"Submitting a job failed. {error}")
        passing = bool(self._jobs or self._roster.blocks)
        self._submit_at = time.monotonic() + (_SLOWEST_POLL_SECONDS if passing else 1)
        if not self._jobs:
            self._faults += 0.1 if passing else max(1, min(len(self._failures), 4))

    def _tell_once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._roster.notes.append(text)


def _tail(log: Path, quote: bool) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 4000))
            lines = file.read().decode(errors="replace").strip().splitlines()[-12:]
    except OSError:
        return f"It left no log at {log}. Check that the job's host sees that folder."
    if not (quote and lines):
        return f"Its log is {log}"
    return "\n".join([f"The end of its log, {log}:", *(f"  {line}" for line in lines)])


def end_jobs(launcher: Launcher, known: Iterable[str] = (), patience: float = 45.0) -> None:
    """Cancel every job of a session, and wait for them to go. Raises if some may still run."""
    deadline, job_ids = time.monotonic() + patience, set(known)
    for attempt in itertools.count():
        try:
            if job_ids:  # first, in case it is only the listing that fails
                launcher.cancel(job_ids)
                job_ids.clear()
            job_ids = set(launcher.find())
            if not job_ids:
                return
            if time.monotonic() > deadline:
                launcher.cancel(job_ids)
                return  # cancelled, and the cluster is slow to clear them
        except LauncherError:
            if time.monotonic() > deadline:
                raise
        time.sleep(min(0.02 * 3 ** min(attempt, 5), 3))
