"""Which blocks of a job are done or masked. Completion is read from here alone."""

import io

import numpy as np

from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.runfolder.done_marks import DoneMarks
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages import stages_of
from blockpredict.stages.stage import Stage
from blockpredict.storage.files import replace_file


class Marks:
    """The done marks of all stages of a job. Methods take a stage's number."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self.stages, self.folder = stages_of(plan), folder
        self._masked_file = folder.state(plan) / "masked.npy"
        self._masked: dict[int, Flags] = {}
        self.of_stage = [DoneMarks(folder.state(plan), s.name, s.count) for s in self.stages]

    def start(self, masked: Flags) -> None:
        """Store which blocks of the first stage's grid lie outside the mask."""
        self._masked_file.parent.mkdir(parents=True, exist_ok=True)
        packed = io.BytesIO()
        np.save(packed, np.packbits(masked))
        replace_file(self._masked_file, packed.getvalue(), durable=True)
        self._masked.clear()

    def exist(self) -> bool:
        """Whether the record of masked blocks is there and whole."""
        return self._read_masked() is not None

    def masked(self, stage: int) -> Flags:
        """Return the blocks that are skipped, since the mask leaves nothing in them."""
        if stage not in self._masked:
            this = self.stages[stage]
            if this.follows_mask:
                flags: Flags | None = self.masked(0)
            elif this.needs:
                flags = ~_made_from(this, ~self.masked(this.needs.number))
            else:
                flags = self._read_masked() if stage == 0 else None
            if flags is None:  # a lost record is written again by the next run
                return np.zeros(this.count, bool)
            self._masked[stage] = flags
        return self._masked[stage]

    def done(self, stage: int) -> Flags:
        return self.of_stage[stage].read()

    def left(self, stage: int) -> Flags:
        return ~(self.done(stage) | self.masked(stage))

    def is_complete(self) -> bool:
        return self.exist() and not any(self.left(stage.number).any() for stage in self.stages)

    def lost_stages(self) -> list[Stage]:
        """Return the stages whose marks are set, but whose files were deleted or replaced."""
        done = (stage for stage in self.stages if self.done(stage.number).any())
        return [stage for stage in done if not stage.is_intact(self.folder)]

    def is_complete_and_intact(self) -> bool:
        return self.is_complete() and not self.lost_stages()

    def clear(self, stage: int, flags: Flags) -> None:
        """Mark blocks as not done, with all that was made from them. The caller holds the locks.

        Later stages go first, so that a kill can't leave a block done whose source is not.
        """
        if not flags.any():
            return
        for later in self.stages:
            if later.needs and later.needs.number == stage:
                self.clear(later.number, _made_from(later, flags))
        self.of_stage[stage].replace(self.done(stage) & ~flags)

    def _read_masked(self) -> Flags | None:
        try:
            packed = np.load(self._masked_file)
        except (FileNotFoundError, ValueError, EOFError):
            return None
        first = self.stages[0]
        return np.tile(
            np.unpackbits(packed, count=len(first.grid)).view(bool), first.plan.time_count
        )


def _made_from(stage: Stage, flags: Flags) -> Flags:
    if stage.count == 1:  # its one block may span all time points
        return np.array([flags.any()])
    points = flags.reshape(stage.plan.time_count, -1)
    return np.concatenate([stage.made_from(each) for each in points])
