"""Keeping the right number of allocations alive: one policy for every launcher."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from blockpredict.config import BlocksConfig
from blockpredict.config.quantities import format_duration
from blockpredict.errors import LauncherError, StopRunError
from blockpredict.launchers.base import AllocationSpec, AllocationStatus, Launcher
from blockpredict.machine.devices import job_count, workers_per_job
from blockpredict.scheduler.worker_registry import WorkerRegistry, WorkerState

# A slot, the place of one allocation, closes after three faults or six deaths. A done block
# resets it.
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
_ENDING_SECONDS = 45.0
# How long polls may fail: long enough for a controller to restart, and longer while work goes on.
_OUTAGE_SECONDS, _OUTAGE_SECONDS_AT_WORK = 300.0, 3600.0
_LONG_PENDING_SECONDS = 20.0
_FORGOTTEN = AllocationStatus("ended", "no longer known to the cluster")


@dataclass
class _Allocation:
    """A submitted allocation that has not been seen to end."""

    id: str
    label: str
    slot: int
    status: AllocationStatus = field(default_factory=lambda: AllocationStatus("pending"))
    since: float = field(default_factory=lambda: time.monotonic())  # in this state
    listed: float = field(default_factory=lambda: time.monotonic())
    polls: int = 0
    uncancelled_since: float | None = None


class WorkerPool:
    """Submits allocations, replaces those that end, and stops the run when that no longer helps."""

    def __init__(self, spec: AllocationSpec, launcher: Launcher, registry: WorkerRegistry) -> None:
        self._spec, self._launcher, self._registry = spec, launcher, registry
        self.blocks = BlocksConfig()  # of the round being served, for its timeout
        self._allocations: dict[str, _Allocation] = {}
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
        """The number of waiting allocations, by the cluster's reason."""
        waiting = (a.status for a in self._allocations.values() if a.status.state == "pending")
        return dict(Counter(status.reason or "just submitted" for status in waiting))

    def poll(self) -> dict[str, AllocationStatus]:
        """Ask about the allocations, if it is time.

        Read the journals before `judge`, so that an allocation's last report is known by then.
        """
        now = time.monotonic()
        leaving = {
            worker.name
            for allocation in self._allocations.values()
            for worker in self._workers(allocation)
            if worker.gone or worker.interrupted
        }
        if leaving - self._leaving:
            self.hurry()
        self._leaving = leaving
        if now < self._polled + self._poll_seconds or not self._allocations:
            return {}
        self._polled = now
        self._poll_seconds = min(self._poll_seconds * 1.3, _SLOWEST_POLL_SECONDS)
        try:
            statuses = self._launcher.poll(list(self._allocations))
        except LauncherError as error:
            self._poll_failed(error, now)
            return {}
        self._outage_began = None
        for allocation in self._allocations.values():
            if allocation.id in statuses:
                allocation.polls, allocation.listed = 0, now
                continue
            allocation.polls += 1
            workers = self._workers(allocation)
            has_left = workers and all(worker.gone for worker in workers)
            if has_left or (allocation.polls >= 3 and now - allocation.listed > _UNLISTED_SECONDS):
                statuses[allocation.id] = _FORGOTTEN
        return statuses

    def hurry(self) -> None:
        """Poll soon, since something has happened to a worker."""
        self._poll_seconds = _FASTEST_POLL_SECONDS if self._launcher.is_remote else 0

    def judge(self, statuses: dict[str, AllocationStatus]) -> None:
        """Take note of what a poll has returned."""
        if self._tries != self._registry.tries:
            self._tries, self._faults, self._ends = self._registry.tries, 0, 0
            self._reopen_slots()
        for allocation_id, status in statuses.items():
            allocation = self._allocations[allocation_id]
            if status.state != allocation.status.state:
                allocation.since = time.monotonic()
            allocation.status = status
            if status.state == "ended":
                self._note_end(allocation)

    def tend(self, statuses: dict[str, AllocationStatus], blocks_left: int) -> None:
        """Judge a poll, and then cancel and submit allocations to suit the blocks that are left."""
        self.judge(statuses)
        self._end_frozen()
        wanted = math.ceil(blocks_left / workers_per_job(self._spec.workers))
        self._cancel_surplus(len(self._allocations) - wanted)
        if blocks_left and self._may_submit():
            self._submit(wanted - len(self._allocations))
        for allocation in self._allocations.values():
            waited = time.monotonic() - allocation.since
            if allocation.status.state == "pending" and waited > _LONG_PENDING_SECONDS:
                reason = allocation.status.reason or "none given"
                self._tell_once(reason, f"Jobs are waiting in the queue. Its reason: {reason}")

    def ids(self) -> list[str]:
        return list(self._allocations)

    def _poll_failed(self, error: LauncherError, now: float) -> None:
        """Stop the run once polls have failed for too long: no lost allocation is replaced."""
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
        return any(worker.ready and worker.is_live for worker in self._registry.workers.values())

    def _workers(self, allocation: _Allocation) -> list[WorkerState]:
        label = allocation.label
        names = [label, *(f"{label}-gpu{n}" for n in range(self._spec.workers.gpus))]
        return [self._registry.workers[name] for name in names if name in self._registry.workers]

    def _note_end(self, allocation: _Allocation, frozen: str = "") -> None:
        del self._allocations[allocation.id]
        workers, status = self._workers(allocation), allocation.status
        cause, is_preempted = frozen or self._explain(status), status.cause == "preempted"
        for worker in workers:
            worker.gone, worker.death = True, cause
            worker.interrupted |= is_preempted
        blamed = [worker for worker in workers if self._registry.lose(worker)]
        if any(worker.done for worker in workers):
            self._failures[allocation.slot] = 0
        self._ends += 1
        self.hurry()
        fault = next((worker.fault for worker in workers if worker.fault), "")
        log = self._spec.log_of(allocation.label)
        self._last_end = (
            f"Job {allocation.id} ended: {fault or cause}\n{_tail(log, quote=not fault)}"
        )
        interrupted = is_preempted or (bool(workers) and all(w.interrupted for w in workers))
        if interrupted and not (fault or frozen or status.cause == "memory"):
            return
        if not fault:
            self._registry.notes.append(f"Job {allocation.id} ended: {cause} (log: {log})")
        started = any(worker.ready for worker in workers) or status.cause == "killed"
        if not blamed:
            self._count_failure(allocation.slot, "fault" if fault or not started else "death")

    def _explain(self, status: AllocationStatus) -> str:
        memory = "Raise workers.memory" if self._launcher.is_remote else "Lower workers.count"
        advice = f"{memory}, or lower blocks.shape."
        if status.cause == "memory":
            return f"it ran out of memory ({status.reason}). {advice}"
        if status.cause == "killed":
            return f"{status.reason}, as happens when it runs out of memory. If so: {advice}"
        if status.cause == "timeout":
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
        for allocation in list(self._allocations.values()):
            workers = [worker for worker in self._workers(allocation) if not worker.gone]
            silence = max((now - worker.last_heard for worker in workers), default=0)
            is_ready = any(worker.ready for worker in self._workers(allocation))
            starting = allocation.status.state == "running" and not is_ready
            if silence > max(timeout, _LEAST_SILENCE_SECONDS):
                cause = f"it froze, and was killed after {format_duration(silence)} of silence"
            elif starting and now - allocation.since > max(timeout, _START_SECONDS):
                cause = f"it had not started after {format_duration(now - allocation.since)}"
            else:
                continue
            if self._cancel([allocation]):
                self._note_end(allocation, f"{cause} (see blocks.timeout)")
                continue
            allocation.uncancelled_since = allocation.uncancelled_since or now
            if now - allocation.uncancelled_since > _OUTAGE_SECONDS and not self._is_at_work():
                raise StopRunError(
                    f"Job {allocation.id} is stuck, and cancelling it keeps failing. End it by "
                    "hand; the same command then resumes the run."
                )

    def _cancel_surplus(self, count: int) -> None:
        """Cancel allocations in the queue first, then those that have been idle for a while."""
        if count <= 0:
            return
        now, allocations = time.monotonic(), self._allocations.values()
        waiting = [a for a in allocations if a.status.state == "pending" and not self._workers(a)]
        idle = [
            allocation
            for allocation in allocations
            if (workers := self._workers(allocation))
            and all(not w.held and now - w.last_busy > _IDLE_SECONDS for w in workers)
        ]
        surplus = [*waiting[::-1], *idle][:count]
        for allocation in surplus if surplus and self._cancel(surplus) else ():
            del self._allocations[allocation.id]
            for worker in self._workers(allocation):
                worker.gone = worker.interrupted = True

    def _cancel(self, allocations: Iterable[_Allocation]) -> bool:
        try:
            self._launcher.cancel([allocation.id for allocation in allocations])
        except LauncherError as error:
            self._tell_once("cancel", f"Cancelling a job failed, and will be tried again. {error}")
            return False
        return True

    def _may_submit(self) -> bool:
        """Whether to submit more. If not, it raises once no allocation is still starting."""
        if self._is_at_work():
            return True
        slots = len(self._failures)
        closed = min(self._failures) >= _MOST_FAILURES
        if closed or self._faults >= min(3 * slots, _MOST_FAULTS_WITH_NO_WORKER):
            if any(a.status.state == "running" for a in self._allocations.values()):
                return False
            raise StopRunError(f"Workers keep failing. {self._last_end}")
        if self._ends >= 12 + 2 * slots:
            raise StopRunError(
                f"{self._ends} jobs in a row ended before they finished a block. Raise "
                f"workers.time, or start again with a smaller blocks.shape. {self._last_end}"
            )
        return True

    def _submit(self, count: int) -> None:
        taken = {allocation.slot for allocation in self._allocations.values()}
        free = [s for s, n in enumerate(self._failures) if n < _MOST_FAILURES and s not in taken]
        # The least suspect slot first: on a local machine a slot is a GPU.
        for slot in sorted(free, key=self._failures.__getitem__)[
            : min(max(count, 0), _SUBMITS_AT_ONCE)
        ]:
            if time.monotonic() < self._submit_at:
                return
            label = f"{self._spec.name.rpartition('-')[2]}-{next(self._numbers)}"
            try:
                allocation_id = self._launcher.submit(label, slot)
            except LauncherError as error:
                self._refused(error)
                return
            self._allocations[allocation_id] = _Allocation(allocation_id, label, slot)
            self.hurry()

    def _refused(self, error: LauncherError) -> None:
        """Wait after a refusal. With allocations or done blocks, it is a quota or an outage."""
        self._last_end = str(error)
        self._tell_once(str(error), f"Submitting a job failed. {error}")
        passing = bool(self._allocations or self._registry.blocks)
        self._submit_at = time.monotonic() + (_SLOWEST_POLL_SECONDS if passing else 1)
        if not self._allocations:
            self._faults += 0.1 if passing else max(1, min(len(self._failures), 4))

    def _tell_once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._registry.notes.append(text)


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


def end_allocations(launcher: Launcher, known: Iterable[str] = ()) -> None:
    """Cancel a session's allocations, and wait for them to go. Raises if some may still run."""
    deadline, ids = time.monotonic() + _ENDING_SECONDS, set(known)
    for attempt in itertools.count():
        try:
            if ids:  # first, in case it is only the listing that fails
                launcher.cancel(ids)
                ids.clear()
            ids = set(launcher.find())
            if not ids:
                return
            if time.monotonic() > deadline:
                launcher.cancel(ids)
                return  # cancelled, and the cluster is slow to clear them
        except LauncherError:
            if time.monotonic() > deadline:
                raise
        time.sleep(min(0.02 * 3 ** min(attempt, 5), 3))
