"""A toy stage, to show that a new kind needs nothing but its file and a line in the table."""

import os
from pathlib import Path

from blockpredict.outputs.arrays import OutputArray
from blockpredict.stages.stage import BlockProcessor, Stage


class BlockSums(Stage):
    """Writes the sum of each predicted block to a text file in the folder $SUMS."""

    @classmethod
    def planned(cls, plan, earlier):
        first = earlier[0]
        place = {"number": len(earlier), "grid": first.grid, "needs": first}
        return [cls(plan=plan, name="sums", title="Sums", **place)]

    def made_from(self, flags):
        return flags

    def open(self, context):
        return Adder(self)


class Adder(BlockProcessor):
    """Sums a block. It fails on one that has a `.broken` file."""

    def __init__(self, stage):
        self.grid, self.folder = stage.grid, Path(os.environ["SUMS"])
        self.array = OutputArray(stage.plan, stage.plan.outputs[0], 0)

    def read(self, index):
        if (self.folder / f"{index}.broken").exists():
            raise ValueError("a broken block")
        return self.array.read(self.grid.roi(index))

    def compute(self, block, before_pass):
        return block.sum(dtype=float)

    def write(self, index, result):
        (self.folder / f"{index}.txt").write_text(f"{result} {os.getpid()}")
        return []
