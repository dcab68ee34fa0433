"""What happened to each block and worker in this session, and which blocks to serve next."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from blockpredict.errors import StopRunError
from blockpredict.machine.devices import job_count
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.events import Event
from blockpredict.stages.marks import Flags, Marks

Block = tuple[int, int]  # level and index
_TRIAL_BLOCKS = 16
_LOSSES_PER_JOB = 3
_SILENCE_SECONDS = 120.0


@dataclass
class Worker:
    name: str
    job: str = ""
    host: str = ""
    device: str = ""
    ready: bool = False
    interrupted: bool = False
    gone: bool = False
    fault: str = ""  # why it retired
    death: str = ""  # how its job ended, once the launcher has said
    done: int = 0
    held: set[Block] = field(default_factory=set)
    seconds: dict[str, float] = field(default_factory=dict)
    last_heard: float = field(default_factory=lambda: time.monotonic())
    last_busy: float = field(default_factory=lambda: time.monotonic())

    @property
    def is_live(self) -> bool:
        """Nobody reports the death of a worker that was started by hand."""
        return not self.gone and time.monotonic() - self.last_heard < _SILENCE_SECONDS


@dataclass(frozen=True)
class Round:
    level: int
    flags: Flags
    solo: bool = False  # each worker holds one block at a time, so a death names its block
    trial: bool = False  # a random few, to tell a bad region from a job that can't work


class Ledger:
    """A block is charged only for a recorded error, or for a death while it was held alone."""

    def __init__(self, plan: Plan, marks: Marks) -> None:
        self._plan, self._marks = plan, marks
        self.workers: dict[str, Worker] = {}
        self.clipped = [0] * len(plan.outputs)
        self.notes: list[str] = []
        self.voxels = self.blocks = 0  # done in this session
        self._errors: dict[Block, list[str]] = defaultdict(list)
        self._deaths: dict[Block, list[Worker]] = defaultdict(list)
        self._suspects: set[Block] = set()
        self._streak: list[Block] = []  # errors since the last success
        self._patience = _TRIAL_BLOCKS
        self._losses = 0  # workers that died with blocks since the last success
        self._round: Round | None = None

    def record(self, name: str, event: Event) -> None:
        worker = self.workers.get(name) or self.workers.setdefault(name, Worker(name))
        worker.last_heard = time.monotonic()
        worker.seconds = event.get("seconds", worker.seconds)
        match event["kind"]:
            case "hello":
                worker.job, worker.host = event["job"], event["host"]
            case "ready":
                worker.ready, worker.device = True, event["device"]
            case "taken" | "done" | "failed" | "returned":
                self._record_block(worker, (event["level"], event["index"]), event)
            case "note":
                self.notes.append(event["text"])
            case "interrupted":
                worker.interrupted = True
            case "retired":
                worker.fault = event["text"]
                self.notes.append(f"Worker {name} on {worker.host} retired: {worker.fault}")
            case "bye":
                worker.gone = True
            case "stop":
                raise StopRunError(event["text"])

    def _record_block(self, worker: Worker, block: Block, event: Event) -> None:
        worker.last_busy = worker.last_heard
        if event["kind"] == "taken":
            worker.held.add(block)
            return
        worker.held.discard(block)
        if event["kind"] == "failed":
            self._errors[block].append(event["text"])
            self._streak.append(block)
        elif event["kind"] == "done":
            worker.done += 1
            self.blocks += 1
            self.voxels += 0 if block[0] else self._plan.grid().roi(block[1]).size
            for output, count in enumerate(event["clipped"]):
                self.clipped[output] += count
            self._errors.pop(block, None)
            self._deaths.pop(block, None)
            self._suspects.discard(block)
            self._streak.clear()
            self._losses = 0

    def charges(self, block: Block) -> list[str]:
        """Why each try failed. A launcher may say only later that a death was a preemption."""
        deaths = [w.fault or w.death for w in self._deaths.get(block, ()) if not w.interrupted]
        cause = next(filter(None, reversed(deaths)), "it died, or outlived blocks.timeout")
        return self._errors.get(block, []) + [f"its worker was lost: {cause}"] * len(deaths)

    def failures(self) -> dict[Block, str]:
        """The blocks that have used up their retries."""
        blocks = {block: self.charges(block) for block in sorted({*self._errors, *self._deaths})}
        retries = self._plan.config.blocks.retries
        return {block: charges[-1] for block, charges in blocks.items() if len(charges) > retries}

    @property
    def settled(self) -> int:
        """Grows with each try that had a result."""
        return (
            self.blocks
            + sum(map(len, self._errors.values()))
            + sum(map(len, self._deaths.values()))
        )

    def lose(self, worker: Worker) -> bool:
        """Suspects what a dead worker held. True if a block bears the blame for its death."""
        if self._round and worker.held and not worker.interrupted:
            level, done = self._round.level, self._marks.done(self._round.level)
            lost = [block for block in worker.held if block[0] == level and not done[block[1]]]
            self._suspects.update(lost)
            self._losses += bool(lost) and not self._round.solo
            for block in lost if self._round.solo else ():
                self._deaths[block].append(worker)
        worker.held.clear()
        return any(worker is dead for deaths in self._deaths.values() for dead in deaths)

    @property
    def doubts_the_job(self) -> bool:
        # Well before those deaths would close every slot.
        workers = self._plan.config.workers
        dying = self._losses > 0 and self._losses >= _LOSSES_PER_JOB * job_count(workers)
        return dying or len(self._streak) >= self._patience

    def next_round(self) -> Round | None:
        """None if no block is left to try. A level waits until the one below it is whole."""
        self._round = self._choose_round()
        return self._round

    def _choose_round(self) -> Round | None:
        left = ((level, self._marks.left(level)) for level in self._marks.levels)
        level, flags = next((pair for pair in left if pair[1].any()), (0, np.zeros(0, bool)))
        flags[[index for at, index in self.failures() if at == level and len(flags)]] = False
        if not flags.any():
            return None
        if self.doubts_the_job and (trial := self._trial(level, flags)):
            return trial
        unsuspected = flags.copy()
        unsuspected[[index for at, index in self._suspects if at == level]] = False
        return Round(level, unsuspected) if unsuspected.any() else Round(level, flags, solo=True)

    def _trial(self, level: int, flags: Flags) -> Round | None:
        untried = flags.copy()
        untried[[index for at, index in [*self._errors, *self._suspects] if at == level]] = False
        self._patience *= 2 if len(self._streak) >= self._patience else 1
        self._losses = 0
        if untried.sum() <= 4 * _TRIAL_BLOCKS:
            return None  # few enough to try them all
        chosen = np.zeros_like(flags)
        generator = np.random.default_rng(int(untried.sum()))
        chosen[generator.choice(np.flatnonzero(untried), _TRIAL_BLOCKS, replace=False)] = True
        return Round(level, chosen, trial=True)

    def end_round(self, ended: Round, finished: bool) -> None:
        """In a round that ran to its end, a block that is still held was lost with its worker."""
        for worker in self.workers.values():
            if finished and worker.held:
                self.lose(worker)
            worker.held.clear()
        tried = [(ended.level, int(i)) for i in np.flatnonzero(ended.flags)] if ended.trial else []
        if tried and all(block in self._errors for block in tried):
            cause, _ = Counter(self._errors[block][-1] for block in tried).most_common(1)[0]
            raise StopRunError(
                f"Every block fails: {len(self._streak)} in a row, the last {len(tried)} from all "
                f"over the volume. For example, {self._plan.describe_block(*tried[0])}:\n  {cause}"
            )
