"""The stages that make the lower levels of a pyramid, each from the level before it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorstore as ts
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.arrays import OutputArray
from blockpredict.plans import Plan
from blockpredict.stages.output_stage import BlockWriter, OutputStage
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext


class Downsample(OutputStage):
    """Makes one level of each OME-Zarr output: by the mean, or by the mode for labels."""

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        finer = next(stage for stage in earlier if isinstance(stage, OutputStage))
        stages: list[Stage] = []
        for level in range(1, len(plan.levels)):
            finer = cls(
                plan=plan,
                number=len(earlier) + len(stages),
                name=f"s{level}",
                title=f"Level s{level}",
                grid=plan.grid(level),
                needs=finer,
                level=level,
            )
            stages.append(finer)
        return stages

    def made_from(self, flags: Flags) -> Flags:
        cells = flags.reshape(self.plan.grid(self.level - 1).counts)
        for axis, factor in enumerate(self.plan.levels[self.level].factors):
            cells = np.logical_or.reduceat(cells, np.arange(0, cells.shape[axis], factor), axis)
        return cells.ravel()

    def open(self, context: StageContext) -> BlockProcessor:
        return _Downsampler(self, BlockWriter(self, context.folder))


class _Slab(NamedTuple):
    """A downsampled slab that is not yet written."""

    block: int
    number: int
    values: list[NDArray[Any]]


class _Downsampler(BlockProcessor):
    """Lets tensorstore downsample while it reads, one slab at a time."""

    def __init__(self, stage: Downsample, writer: BlockWriter) -> None:
        plan, level = stage.plan, stage.level
        self._stage, self._writer, self._factors = stage, writer, plan.levels[level].factors
        self._finer = [OutputArray(plan, output, level - 1) for output in plan.outputs_at(level)]

    def read(self, index: int) -> _Slab:
        return self._read_slab(index, 0)

    def compute(self, block: _Slab, before_pass: Callable[[int], None]) -> _Slab:
        """Go on from the first slab to the last, writing each before the next is read."""
        slab, count = block, len(self._stage.slabs(block.block))
        for number in range(1, count):
            before_pass(count - 1 - number)
            self._writer.write(*slab)
            slab.values.clear()
            slab = self._read_slab(block.block, number)
        return slab

    def write(self, index: int, result: _Slab) -> list[int]:
        self._writer.write(*result)
        return []

    def _read_slab(self, index: int, number: int) -> _Slab:
        roi = self._stage.slabs(index)[number]
        return _Slab(index, number, [self._downsampled(finer, roi) for finer in self._finer])

    def _downsampled(self, finer: OutputArray, roi: Roi) -> NDArray[Any]:
        method: Literal["mode", "mean"] = "mode" if finer.output.argmax else "mean"
        coarse = ts.downsample(finer.store, [1, *self._factors], method)
        block = np.empty((coarse.shape[0], *roi.shape), finer.output.dtype)
        # A chunk at a time, since the source is up to eight times the slab.
        for corner in itertools.product(*map(range, roi.begin, roi.end, finer.output.chunks)):
            piece = Roi(Coordinate(corner), finer.output.chunks).intersect(roi)
            target = (slice(None), *(piece - roi.offset).to_slices())
            block[target] = coarse[(slice(None), *piece.to_slices())].read().result()
        return block
