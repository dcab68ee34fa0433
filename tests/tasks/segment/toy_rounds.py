"""A toy method: `components`, whose blocks are joined in rounds, eight cells at a time."""

from dataclasses import dataclass, replace

import numpy as np
from funlib.geometry import Coordinate

from blockpredict.geometry.blocks import BlockGrid
from blockpredict.stages.stage import BlockProcessor, Stage, Written, coarser, whole_volume
from blockpredict.tasks.segment.block_files import BlockFiles, StoredTables, write_tables
from blockpredict.tasks.segment.methods.components import Components
from blockpredict.tasks.segment.stages import Cut, Merge, Relabel


class Rounds(Components):
    """Has `merge-1`, `merge-2` and so on between its cut and its merge."""

    def stages(self):
        cut, rounds = super().stages()[0], []
        while not rounds or rounds[-1].blocks.per_time > 1:
            rounds.append(Round.after(cut, rounds))
        merge = LastMerge.of(cut)
        merge = replace(merge, needs=(whole_volume(rounds[-1]), *merge.needs))
        return [cut, *rounds, merge, Relabel.of(merge)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Round(Stage):
    """Lists the touching fragments of a cell: those of its eight parts, and those between them."""

    cut: Cut
    finer: "Round | None"

    @classmethod
    def after(cls, cut, rounds):
        plan, name, side = cut.plan, f"merge-{len(rounds) + 1}", 2 << len(rounds)
        blocks = BlockGrid(plan.shape, Coordinate(plan.block_shape) * side, plan.time_count)
        return cls(
            plan=plan,
            name=name,
            title=name.capitalize(),
            blocks=blocks,
            product=BlockFiles.of_run(plan, name, blocks),
            needs=(coarser(cut, (side,) * 3), *(coarser(r, (2, 2, 2)) for r in rounds[-1:])),
            cut=cut,
            finer=rounds[-1] if rounds else None,
        )

    def open(self, context):
        return Joiner(self, context)


class Joiner(BlockProcessor):
    """A row of its result is the block and the label of one fragment, then those of another."""

    def __init__(self, stage, context):
        self.stage, self.time = stage, context.time
        self.fragments = stage.cut.tables(context, lambda: None)

    def read(self, index):
        finer, grid, cell = self.stage.finer, self.fragments.grid, self.stage.blocks.roi(index)
        rows, part = [np.zeros((0, 4), int)], (finer.blocks if finer else grid).block_shape
        for number in range(finer.blocks.per_time) if finer else ():
            if cell.contains(finer.blocks.roi(number)):
                file = finer.product.file(self.time * finer.blocks.per_time + number)
                rows.append(StoredTables(file)["pairs"])
        for block in (number for number in range(len(grid)) if cell.contains(grid.roi(number))):
            for axis, end in enumerate(grid.roi(block).end):
                if end < cell.end[axis] and end % part[axis] == 0:
                    rows.append(self._across(block, axis))
        return np.unique(np.concatenate(rows), axis=0)

    def _across(self, block, axis):
        following = block + int(np.prod(self.fragments.grid.counts[axis + 1 :]))
        here, there = self.fragments.read(block), self.fragments.read(following)
        if here is None or there is None:
            return np.zeros((0, 4), int)
        u, v = here[f"high{axis}"].ravel().astype(int), there[f"low{axis}"].ravel().astype(int)
        rows = np.stack(np.broadcast_arrays(block, u, following, v), 1)
        return rows[(u > 0) & (v > 0)]

    def write(self, index, result):
        write_tables(self.stage.product.file(index), {"pairs": result})
        return Written()


class LastMerge(Merge):
    """Numbers the objects that the last round has found."""

    def objects(self, fragments, time):
        rows = StoredTables(self.needs[0].stage.product.file(time))["pairs"]
        groups = fragments.connected([fragments.starts[rows[:, ::2]] + rows[:, 1::2] - 1])[1]
        return fragments.objects(groups, self.plan.settings.min_size)
