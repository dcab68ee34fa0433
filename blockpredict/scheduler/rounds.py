"""A round: one list of blocks, from one job or several."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np

from blockpredict.blockserver.mark_copier import MarkRange
from blockpredict.geometry.blocks import Flags
from blockpredict.runfolder.round_listing import ListedBatch, RoundListing
from blockpredict.scheduler.job import ActiveJob
from blockpredict.scheduler.retry_tracker import Batch

# Workers hand back the blocks of a stopped job. With more than these, a new round is quicker.
_MOST_BLOCKS_TO_HAND_BACK = 1000


class Round:
    """Numbers the blocks of its batches one after another, as the block server hands them out."""

    def __init__(self, number: int, batches: list[tuple[ActiveJob, Batch]]) -> None:
        self.batches = batches
        self.flags: Flags = np.concatenate([batch.flags for _, batch in batches])
        sizes = [len(batch.flags) for _, batch in batches]
        self._firsts = [0, *itertools.accumulate(sizes[:-1])]
        listed = itertools.chain.from_iterable(map(_listed, batches, self._firsts))
        self.listing = RoundListing(
            number=number, batches=tuple(listed), isolated=batches[0][1].isolated
        )
        # For each job that is still active, `retries.blocks` once its batch is done.
        self._goals = {job: job.retries.blocks + int(batch.flags.sum()) for job, batch in batches}

    @classmethod
    def gather(cls, number: int, jobs: Iterable[ActiveJob]) -> "Round | None":
        """Make a round of the jobs' next batches. Isolated ones wait until there are no others."""
        batches = [(job, job.retries.batch) for job in jobs if job.retries.batch]
        shared = [(job, batch) for job, batch in batches if not batch.isolated]
        return cls(number, shared or batches) if batches else None

    def timeout_seconds(self) -> float:
        """The longest of its stages', since the block server has one timeout for a round."""
        return max(job.record.stages[batch.stage].timeout_seconds() for job, batch in self.batches)

    def mark_ranges(self) -> list[MarkRange]:
        """Where the done marks go, for each job that is still active."""
        return [
            MarkRange(str(job.record.of[batch.stage].marks_file), first, len(batch.flags))
            for (job, batch), first in zip(self.batches, self._firsts, strict=True)
            if job in self._goals
        ]

    def stop_jobs_of(self, errors: Mapping[str, OSError]) -> None:
        """Stop the jobs whose files of done marks can't be written."""
        for job, batch in self.batches:
            if error := errors.get(str(job.record.of[batch.stage].marks_file)):
                with job.stopping_at_write_faults():
                    raise error

    def take_finished(self) -> list[ActiveJob]:
        """Return the jobs that have become complete, unless the round has only one."""
        if len(self.batches) == 1:
            return []
        done = [job for job, goal in self._goals.items() if job.retries.blocks >= goal]
        finished = [job for job in done if job.is_complete()]
        for job in finished:
            del self._goals[job]
        return finished

    @property
    def is_pointless(self) -> bool:
        """Whether to give it up: for the canary batch of a failing job, or for a stopped job."""
        stopped = [job for job in self._goals if job.retries.fatal_error]
        to_hand_back = sum(self._goals[job] - job.retries.blocks for job in stopped)
        return (
            (bool(stopped) and len(stopped) == len(self._goals))
            or to_hand_back > _MOST_BLOCKS_TO_HAND_BACK
            or any(job.retries.needs_canary and not batch.canary for job, batch in self.batches)
        )


class RoundExecutor(Protocol):
    """Has the blocks of a round done: by workers, or in this process."""

    def run(self, blocks: Round) -> bool:
        """Return True if each block was handed out, and came back or was lost."""

    def await_causes_of_death(self) -> None:
        """Give the launcher time to say why workers died, since a preemption is no failure."""

    def close(self) -> None:
        """End the block server, or release the model."""


def _listed(pair: tuple[ActiveJob, Batch], first: int) -> Iterator[ListedBatch]:
    """List a batch for each time point in which it has a block."""
    job, batch = pair
    stage = job.record.stages[batch.stage]
    each, block_bytes = stage.blocks.per_time, stage.block_bytes
    for time in np.flatnonzero(batch.flags.reshape(-1, each).any(1)).tolist():
        yield ListedBatch(
            job=job.number,
            run_folder=str(job.folder.path),
            run_id=job.plan.run_id,
            generation=job.plan.generation,
            stage=batch.stage,
            time=time,
            skipped=time * each,
            first=first + time * each,
            block_bytes=block_bytes,
        )
