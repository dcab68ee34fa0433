"""What tells a worker which job, stage and block a number from the block server stands for."""

import bisect

from blockpredict.storage.records import Record


class ListedBatch(Record):
    """One stage of one job at one time point. Its blocks are numbered from `first` on."""

    job: int  # the job's number in this session
    run_folder: str
    run_id: str
    generation: int = 0  # of its plan
    stage: str
    time: int = 0
    skipped: int = 0  # the stage's blocks of earlier time points
    first: int
    block_bytes: int


class RoundListing(Record):
    """The batches of one round, in the order in which they are served."""

    number: int
    batches: tuple[ListedBatch, ...]
    isolated: bool  # each worker holds one block at a time, so that a death points to its block

    def locate(self, number: int) -> tuple[ListedBatch, int]:
        """Return the batch of a block, and the block's index in its stage."""
        batch = self.batches[bisect.bisect(self.batches, number, key=lambda b: b.first) - 1]
        return batch, batch.skipped + number - batch.first
