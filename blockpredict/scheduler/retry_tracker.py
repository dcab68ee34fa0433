"""Counting the failures of a job's blocks, and picking the blocks to try next."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from blockpredict.errors import BlockpredictError, StopRunError
from blockpredict.geometry.blocks import Flags
from blockpredict.machine.devices import job_count
from blockpredict.runfolder.events import Event
from blockpredict.stages.job_record import JobRecord

Block = tuple[str, int]  # the name of a stage, and an index in its grid
_CANARY_BLOCKS = 16
_LOSSES_PER_CLUSTER_JOB = 3


class DeadWorker(Protocol):
    """Why a worker died. A launcher may fill this in only later."""

    interrupted: bool
    fault: str
    death: str


@dataclass(frozen=True)
class Batch:
    """The blocks of one stage that a job adds to a round."""

    stage: str
    flags: Flags
    isolated: bool = False  # each worker holds one block at a time, so a death points to its block
    canary: bool = False  # a random few, to tell a bad region from a job that can't work


class RetryTracker:
    """Counts each block's failures in this session, and picks the job's next batch.

    A worker's death counts against a block only if the worker held no other.
    """

    def __init__(self, record: JobRecord) -> None:
        self.counts: Counter[str] = Counter()  # the stages' counters, in this session
        self.voxels = self.blocks = 0  # done in this session
        self.follow(record)
        self.fatal_error: BlockpredictError | None = self._check_guards()  # no retry can help
        self.batch: Batch | None = None  # the one being served
        self._errors: dict[Block, list[str]] = defaultdict(list)
        self._deaths: dict[Block, list[DeadWorker]] = defaultdict(list)
        self._suspects: set[Block] = set()  # held by a worker when it died
        self._errors_in_a_row = 0
        self._patience = _CANARY_BLOCKS
        self._losses = 0  # workers that died with blocks since the last success

    def follow(self, record: JobRecord) -> None:
        """Go on with the record of a revised plan."""
        self._plan, self._record = record.plan, record
        guards = {n: s.guard(record.of[n], record.masked(n)) for n, s in record.stages.items()}
        self._guards = {name: guard for name, guard in guards.items() if guard}

    def record(self, event: Event) -> None:
        """Take note of a block that is `done` or has `failed`."""
        block = event["stage"], event["index"]
        if event["kind"] == "failed":
            self._errors[block].append(event["text"])
            self._errors_in_a_row += 1
            return
        self.blocks += 1
        (stage, index), main = block, self._record.main
        self.voxels += main.blocks.roi(index).size if stage == main.name else 0
        self.counts.update(event["counts"])
        if guard := self._guards.get(stage):
            error = guard.after_block(index, event["counts"])
            self.fatal_error = self.fatal_error or error
        self._errors.pop(block, None)
        self._deaths.pop(block, None)
        self._suspects.discard(block)
        self._errors_in_a_row = self._losses = 0

    def lose(self, worker: DeadWorker, held: list[Block]) -> bool:
        """Suspect the blocks that a dead worker held. True if its death counts against one."""
        if self.batch is None:
            return False
        stage, done = self.batch.stage, self._record.done(self.batch.stage)
        lost = [block for block in held if block[0] == stage and not done[block[1]]]
        self._suspects.update(lost)
        if not self.batch.isolated:
            self._losses += bool(lost)
            return False
        for block in lost:
            self._deaths[block].append(worker)
        return bool(lost)

    def failures(self) -> dict[Block, str]:
        """Return the blocks that have used up their retries, each with its last error."""
        causes = {block: self._causes(block) for block in sorted({*self._errors, *self._deaths})}
        retries = self._plan.config.blocks.retries
        return {block: each[-1] for block, each in causes.items() if len(each) > retries}

    @property
    def needs_canary(self) -> bool:
        """Whether so much has failed in a row that the whole job may be unable to work."""
        # Well before those deaths would close every slot.
        dying = self._losses > 0 and (
            self._losses >= _LOSSES_PER_CLUSTER_JOB * job_count(self._plan.config.workers)
        )
        return dying or self._errors_in_a_row >= self._patience

    def next_batch(self) -> Batch | None:
        """Pick the blocks to try next. None if there are none."""
        self.fatal_error = self.fatal_error or self._check_guards()
        self.batch = None if self.fatal_error else self._choose_batch()
        return self.batch

    def end_batch(self) -> None:
        """Stop the job if every block of a canary batch has failed."""
        batch = self.batch
        if batch is None or not batch.canary:
            return
        tried = [(batch.stage, int(index)) for index in np.flatnonzero(batch.flags)]
        if all(block in self._errors for block in tried):
            cause, _ = Counter(self._errors[block][-1] for block in tried).most_common(1)[0]
            example = self._record.stages[batch.stage].describe_block(tried[0][1])
            self.fatal_error = StopRunError(
                f"Every block fails: {self._errors_in_a_row} in a row, the last {len(tried)} from "
                f"all over the volume. For example, {example}:\n  {cause}"
            )

    def _check_guards(self) -> StopRunError | None:
        return next(filter(None, (guard.check() for guard in self._guards.values())), None)

    def _causes(self, block: Block) -> list[str]:
        """Why each try failed. A launcher may say only later that a death was a preemption."""
        deaths = [w.fault or w.death for w in self._deaths.get(block, ()) if not w.interrupted]
        cause = next(filter(None, reversed(deaths)), "it died, or outlived blocks.timeout")
        return self._errors.get(block, []) + [f"its worker was lost: {cause}"] * len(deaths)

    def _choose_batch(self) -> Batch | None:
        """Take the first stage that has blocks to try, and whose needs are complete."""
        complete: set[str] = set()
        for name, stage in self._record.stages.items():
            if all(need.stage.name in complete for need in stage.needs):
                flags = self._record.left(name)
                if not flags.any():
                    complete.add(name)
                flags[_indices(name, *self.failures())] = False
                if flags.any():
                    return self._batch_of(name, flags)
            if stage.revises_plan and name not in complete:
                break
        return None

    def _batch_of(self, stage: str, flags: Flags) -> Batch:
        if self.needs_canary and (canary := self._canary(stage, flags)):
            return canary
        unsuspected = flags.copy()
        unsuspected[_indices(stage, *self._suspects)] = False
        return (
            Batch(stage, unsuspected) if unsuspected.any() else Batch(stage, flags, isolated=True)
        )

    def _canary(self, stage: str, flags: Flags) -> Batch | None:
        untried = flags.copy()
        untried[_indices(stage, *self._errors, *self._suspects)] = False
        self._patience *= 2 if self._errors_in_a_row >= self._patience else 1
        self._losses = 0
        if untried.sum() <= 4 * _CANARY_BLOCKS:
            return None  # few enough to try them all
        chosen = np.zeros_like(flags)
        generator = np.random.default_rng(int(untried.sum()))
        chosen[generator.choice(np.flatnonzero(untried), _CANARY_BLOCKS, replace=False)] = True
        return Batch(stage, chosen, canary=True)


def _indices(stage: str, *blocks: Block) -> list[int]:
    return [index for name, index in blocks if name == stage]
