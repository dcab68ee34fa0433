"""Counting the failures of a job's blocks, and picking the blocks to try next."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from blockpredict.errors import BlockpredictError, StopRunError
from blockpredict.geometry.blocks import Flags
from blockpredict.machine.devices import job_count
from blockpredict.plans import Plan
from blockpredict.runfolder.events import Event
from blockpredict.stages.marks import Marks
from blockpredict.tasks.predict.clipping import ClippingGuard

Block = tuple[int, int]  # the number of a stage, and an index in its grid
_TRIAL_BLOCKS = 16
_LOSSES_PER_CLUSTER_JOB = 3


class DeadWorker(Protocol):
    """Why a worker died. A launcher may fill this in only later."""

    interrupted: bool
    fault: str
    death: str


@dataclass(frozen=True)
class Batch:
    """The blocks of one stage that a job adds to a round."""

    stage: int
    flags: Flags
    solo: bool = False  # each worker holds one block at a time, so a death points to its block
    trial: bool = False  # a random few, to tell a bad region from a job that can't work


class Ledger:
    """Counts each block's failures in this session, and picks the job's next batch.

    A worker's death counts against a block only if the worker held no other.
    """

    def __init__(self, plan: Plan, marks: Marks) -> None:
        self._plan, self._marks = plan, marks
        self.clipped = [0] * len(plan.outputs)
        self.voxels = self.blocks = 0  # done in this session
        self._clipping = ClippingGuard(plan, marks)
        # Set once no retry can help.
        self.fatal_error: BlockpredictError | None = self._clipping.check()
        self.batch: Batch | None = None  # the one being served
        self._errors: dict[Block, list[str]] = defaultdict(list)
        self._deaths: dict[Block, list[DeadWorker]] = defaultdict(list)
        self._suspects: set[Block] = set()  # held by a worker when it died
        self._errors_in_a_row = 0
        self._patience = _TRIAL_BLOCKS
        self._losses = 0  # workers that died with blocks since the last success

    def record(self, event: Event) -> None:
        """Take note of a block that is `done` or has `failed`."""
        block = event["stage"], event["index"]
        if event["kind"] == "failed":
            self._errors[block].append(event["text"])
            self._errors_in_a_row += 1
            return
        self.blocks += 1
        grid = self._marks.stages[0].grid
        self.voxels += 0 if block[0] else grid.roi(block[1] % len(grid)).size
        for output, count in enumerate(event["clipped"]):
            self.clipped[output] += count
        if block[0] == 0:
            too_clipped = self._clipping.after_block(block[1], event["clipped"])
            self.fatal_error = self.fatal_error or too_clipped
        self._errors.pop(block, None)
        self._deaths.pop(block, None)
        self._suspects.discard(block)
        self._errors_in_a_row = self._losses = 0

    def lose(self, worker: DeadWorker, held: list[Block]) -> bool:
        """Suspect the blocks that a dead worker held. True if its death counts against one."""
        if self.batch is None:
            return False
        stage, done = self.batch.stage, self._marks.done(self.batch.stage)
        lost = [block for block in held if block[0] == stage and not done[block[1]]]
        self._suspects.update(lost)
        if not self.batch.solo:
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
    def needs_trial(self) -> bool:
        """Whether so much has failed in a row that the whole job may be unable to work."""
        # Well before those deaths would close every slot.
        dying = self._losses > 0 and (
            self._losses >= _LOSSES_PER_CLUSTER_JOB * job_count(self._plan.config.workers)
        )
        return dying or self._errors_in_a_row >= self._patience

    def next_batch(self) -> Batch | None:
        """Pick the blocks to try next. None if there are none."""
        self.fatal_error = self.fatal_error or self._clipping.check()
        self.batch = None if self.fatal_error else self._choose_batch()
        return self.batch

    def end_batch(self) -> None:
        """Stop the job if every block of a trial has failed."""
        batch = self.batch
        if batch is None or not batch.trial:
            return
        tried = [(batch.stage, int(index)) for index in np.flatnonzero(batch.flags)]
        if all(block in self._errors for block in tried):
            cause, _ = Counter(self._errors[block][-1] for block in tried).most_common(1)[0]
            example = self._marks.stages[batch.stage].describe_block(tried[0][1])
            self.fatal_error = StopRunError(
                f"Every block fails: {self._errors_in_a_row} in a row, the last {len(tried)} from "
                f"all over the volume. For example, {example}:\n  {cause}"
            )

    def _causes(self, block: Block) -> list[str]:
        """Why each try failed. A launcher may say only later that a death was a preemption."""
        deaths = [w.fault or w.death for w in self._deaths.get(block, ()) if not w.interrupted]
        cause = next(filter(None, reversed(deaths)), "it died, or outlived blocks.timeout")
        return self._errors.get(block, []) + [f"its worker was lost: {cause}"] * len(deaths)

    def _choose_batch(self) -> Batch | None:
        """Take the first stage that has blocks to try, and whose `needs` is complete."""
        complete: set[int] = set()
        for stage in self._marks.stages:
            if stage.needs and stage.needs.number not in complete:
                continue
            flags = self._marks.left(stage.number)
            if not flags.any():
                complete.add(stage.number)
            flags[_indices(stage.number, *self.failures())] = False
            if flags.any():
                return self._batch_of(stage.number, flags)
        return None

    def _batch_of(self, stage: int, flags: Flags) -> Batch:
        if self.needs_trial and (trial := self._trial(stage, flags)):
            return trial
        unsuspected = flags.copy()
        unsuspected[_indices(stage, *self._suspects)] = False
        return Batch(stage, unsuspected) if unsuspected.any() else Batch(stage, flags, solo=True)

    def _trial(self, stage: int, flags: Flags) -> Batch | None:
        untried = flags.copy()
        untried[_indices(stage, *self._errors, *self._suspects)] = False
        self._patience *= 2 if self._errors_in_a_row >= self._patience else 1
        self._losses = 0
        if untried.sum() <= 4 * _TRIAL_BLOCKS:
            return None  # few enough to try them all
        chosen = np.zeros_like(flags)
        generator = np.random.default_rng(int(untried.sum()))
        chosen[generator.choice(np.flatnonzero(untried), _TRIAL_BLOCKS, replace=False)] = True
        return Batch(stage, chosen, trial=True)


def _indices(stage: int, *blocks: Block) -> list[int]:
    return [index for number, index in blocks if number == stage]
