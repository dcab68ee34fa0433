"""What the scheduler knows of its workers, from their journals."""

import time
from collections import defaultdict
from dataclasses import dataclass, field

from blockpredict.errors import StopRunError
from blockpredict.runfolder.events import Event
from blockpredict.scheduler.retry_tracker import Block, RetryTracker

_SILENCE_SECONDS = 120.0


@dataclass
class WorkerState:
    """One worker, as it has last reported."""

    name: str
    allocation: str = ""
    host: str = ""
    device: str = ""
    ready: bool = False
    interrupted: bool = False
    gone: bool = False
    fault: str = ""  # why it could not go on
    death: str = ""  # how its allocation ended, once the launcher has said
    killed_by_block: bool = False
    done: int = 0
    unopened: dict[int, str] = field(default_factory=dict)  # the jobs that it can't open, and why
    held: set[tuple[int, Block]] = field(default_factory=set)  # with the number of each one's job
    seconds: dict[str, float] = field(default_factory=dict)
    last_heard: float = field(default_factory=lambda: time.monotonic())
    last_busy: float = field(default_factory=lambda: time.monotonic())

    @property
    def is_live(self) -> bool:
        """Whether it has reported lately. Nobody reports the death of one started by hand."""
        return not self.gone and time.monotonic() - self.last_heard < _SILENCE_SECONDS


class WorkerRegistry:
    """Keeps the state of each worker, and passes news of a block on to its job's tracker."""

    def __init__(self) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.retry_trackers: dict[int, RetryTracker] = {}  # of the active jobs, by number
        self.notes: list[str] = []  # for the user
        self.changed_jobs: set[int] = set()  # since the last report
        self.voxels = self.blocks = 0  # done in this session
        self.tries = 0  # that have had a result, good or bad

    def record(self, name: str, event: Event) -> None:
        worker = self.workers.get(name) or self.workers.setdefault(name, WorkerState(name))
        worker.last_heard = time.monotonic()
        worker.seconds = event.get("seconds", worker.seconds)
        match event["kind"]:
            case "hello":
                worker.allocation, worker.host = event["cluster_job"], event["host"]
            case "ready":
                worker.ready, worker.device = True, event["device"]
            case "taken" | "done" | "failed" | "returned":
                self._record_block(worker, event)
            case "note":
                self.notes.append(event["text"])
            case "interrupted":
                worker.interrupted = True
            case "worker failed":
                worker.fault = event["text"]
                self.notes.append(f"Worker {name} on {worker.host} failed: {worker.fault}")
            case "bye":
                worker.gone = True
            case "unable":
                worker.unopened[event["job"]] = event["text"]
            case "stop" if tracker := self.retry_trackers.get(event["job"]):
                tracker.fatal_error = tracker.fatal_error or StopRunError(event["text"])
                self.tries += 1
        if event["kind"] in ("unable", "alive", "bye"):
            self._stop_unopenable_jobs()

    def _stop_unopenable_jobs(self) -> None:
        """Stop each job that none of the live workers can open, if there are any."""
        live = [worker for worker in self.workers.values() if worker.is_live]
        for job, why in live[0].unopened.items() if live else ():
            tracker = self.retry_trackers.get(job)
            if tracker and not tracker.fatal_error and all(job in w.unopened for w in live):
                tracker.fatal_error = StopRunError(f"No worker can open this job: {why}")
                self.tries += 1

    def lose(self, worker: WorkerState) -> bool:
        """Tell the trackers what a dead worker held. True if its death counts against a block."""
        held: dict[int, list[Block]] = defaultdict(list)
        for job, block in () if worker.interrupted else worker.held:
            held[job].append(block)
        for job in held.keys() & self.retry_trackers.keys():
            if self.retry_trackers[job].lose(worker, held[job]):
                worker.killed_by_block = True
                self.tries += 1
        worker.held.clear()
        return worker.killed_by_block

    def end_round(self, finished: bool) -> None:
        """In a round that ran to its end, a block that is still held was lost with its worker."""
        for worker in self.workers.values():
            if finished and worker.held:
                self.lose(worker)
            worker.held.clear()

    def _record_block(self, worker: WorkerState, event: Event) -> None:
        job, block = event["job"], (event["stage"], event["index"])
        worker.last_busy = worker.last_heard
        self.changed_jobs.add(job)
        if event["kind"] == "taken":
            worker.held.add((job, block))
            return
        worker.held.discard((job, block))
        if event["kind"] == "returned":
            return
        self.tries += 1
        worker.done += event["kind"] == "done"
        self.blocks += event["kind"] == "done"
        if tracker := self.retry_trackers.get(job):
            before = tracker.voxels
            tracker.record(event)
            self.voxels += tracker.voxels - before
