"""The records of all stages of a job. Completion is read from here alone."""

import io
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import state_folder
from blockpredict.stages.stage import Stage
from blockpredict.storage.files import replace_file

BlockSet = Mapping[str, Flags]  # blocks of several stages, by the stage's name


class JobRecord:
    """Which blocks of each stage are done, and which are skipped for the mask."""

    def __init__(self, plan: Plan, stages: Sequence[Stage[Plan]]) -> None:
        """`stages` are in an order in which each follows those that it needs."""
        folder = state_folder(plan)
        self.plan, self.folder, self.stages = plan, folder, {s.name: s for s in stages}
        self.of = {s.name: BlockRecord(folder, s.name, len(s.blocks)) for s in stages}
        # The one whose blocks `plan` and `status` count.
        self.main = next(stage for stage in stages if stage.skips_masked)
        self._outside_file = folder / "masked.npy"
        self._masked: dict[str, Flags] = {}

    @cached_property
    def outside(self) -> Flags | None:
        """The blocks of a time point that lie outside the mask, or None if that record is lost."""
        try:
            packed = np.load(self._outside_file)
        except (FileNotFoundError, ValueError, EOFError):
            return None
        return np.unpackbits(packed, count=len(self.plan.grid())).view(bool)

    def set_outside(self, outside: Flags) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        np.save(packed := io.BytesIO(), np.packbits(outside))
        replace_file(self._outside_file, packed.getvalue(), durable=True)
        self.outside = outside
        self._masked.clear()

    def masked(self, stage: str) -> Flags:
        """Return the blocks that are skipped, since the mask leaves nothing in them."""
        if stage not in self._masked:
            none = np.zeros(len(self.plan.grid()), bool)
            self._masked[stage] = self.stages[stage].masked(
                none if self.outside is None else self.outside
            )
        return self._masked[stage]

    def done(self, stage: str) -> Flags:
        return self.of[stage].done()

    def left(self, stage: str) -> Flags:
        return ~(self.done(stage) | self.masked(stage))

    def is_complete(self) -> bool:
        return self.outside is not None and not any(self.left(name).any() for name in self.stages)

    def with_dependents(self, *chosen: BlockSet) -> dict[str, Flags]:
        """Return these blocks and all that are made from them, with an entry for every stage."""
        found: dict[str, Flags] = {}
        for name, stage in self.stages.items():
            found[name] = np.zeros(len(stage.blocks), bool)
            for blocks in chosen:
                found[name] |= blocks.get(name, False)
            cells = stage.blocks.cells(found[name])
            for need in stage.needs:
                if (flags := found[need.stage.name]).any():
                    cells |= need.affects(need.stage.blocks.cells(flags))
        return found

    def revision(self) -> tuple[Plan, BlockSet] | None:
        """Return the plan that a complete stage has revised, and the blocks that it outdates."""
        old = self.plan
        for name, stage in self.stages.items():
            if stage.revises_plan and not self.left(name).any():
                plan, times = stage.revised_plan(), range(old.time_count)
                if any(plan.point(time) != old.point(time) for time in times):
                    differs = [plan.statistics(time) != old.statistics(time) for time in times]
                    return plan, self.made_from_statistics(np.array(differs))
        return None

    def made_from_statistics(self, times: Flags) -> BlockSet:
        """Return the blocks that depend directly on the input's statistics at these time points."""
        stages = [self.main, *(stage for stage in self.stages.values() if stage.samples_input)]
        return {stage.name: np.repeat(times, stage.blocks.per_time) for stage in stages}

    def needed(self, stage: str, *also_left: BlockSet) -> Flags:
        """Return a stage's blocks at the time points where one left, or among these, reads it."""
        again, blocks = self.with_dependents(*also_left), self.stages[stage].blocks
        times = np.zeros(blocks.times, bool)
        for name, reader in self.stages.items():
            if any(need.stage.name == stage for need in reader.needs):
                left = self.left(name) | again[name] & ~self.masked(name)
                times |= left.reshape(reader.blocks.times, -1).any(1)
        return np.repeat(times, blocks.per_time)

    def clear(self, blocks: BlockSet) -> None:
        """Mark blocks as not done, with all that was made from them. The caller holds the locks.

        Later stages go first, so that a kill can't leave a block done whose source is not.
        """
        for name, flags in reversed(self.with_dependents(blocks).items()):
            if flags.any():
                self.of[name].clear(flags, self.plan.generation + 1)
