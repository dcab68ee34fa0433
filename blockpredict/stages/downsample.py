"""The stages that make the lower levels of a pyramid, each from the level before it."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import tensorstore as ts
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.arrays import OutputArray, Outputs
from blockpredict.plans import Plan
from blockpredict.stages.output_stage import Arrays, OutputStage
from blockpredict.stages.stage import BlockProcessor, StageContext, Written, coarser


class Downsample(OutputStage[Plan]):
    """Makes one level of each OME-Zarr output: by the mean, or by the mode for labels."""

    @classmethod
    def of(cls, finer: OutputStage[Plan]) -> "Downsample":
        plan, level = finer.plan, finer.product.level + 1
        return cls(
            plan=plan,
            name=f"s{level}",
            title=f"Level s{level}",
            blocks=plan.blocks(level),
            product=Arrays(plan, level),
            needs=(coarser(finer, plan.levels[level].factors),),
        )

    def masked(self, outside: Flags) -> Flags:
        (finer,) = self.needs
        return ~finer.affects(finer.stage.blocks.cells(~finer.stage.masked(outside))).ravel()

    def open(self, context: StageContext) -> BlockProcessor:
        return _Downsampler(self, context.time)


class _Downsampler(BlockProcessor):
    """Lets tensorstore downsample while it reads, one slab at a time."""

    def __init__(self, stage: Downsample, time: int) -> None:
        plan, level = stage.plan, stage.product.level
        self._stage, self._factors = stage, plan.levels[level].factors
        self._outputs = Outputs(plan, level, time)
        self._finer = [OutputArray(plan, each, level - 1, time) for each in plan.outputs_at(level)]

    def compute(self, block: int, before_pass: Callable[[int], None]) -> dict[int, int]:
        """Write each slab before the next is read, and return the checksums."""
        slabs, checksums = self._stage.slabs(block), dict[int, int]()
        for number, roi in enumerate(slabs):
            before_pass(len(slabs) - 1 - number)
            checksums |= self._outputs.write(roi, [self._downsampled(f, roi) for f in self._finer])
        return checksums

    def write(self, index: int, result: dict[int, int]) -> Written:
        return Written(result)

    def _downsampled(self, finer: OutputArray, roi: Roi) -> NDArray[Any]:
        method: Literal["mode", "mean"] = "mode" if finer.output.is_labels else "mean"
        coarse = ts.downsample(finer.store, [1, *self._factors], method)
        block = np.empty((coarse.shape[0], *roi.shape), finer.output.dtype)
        # A chunk at a time, since the source is up to eight times the slab.
        for corner in itertools.product(*map(range, roi.begin, roi.end, finer.output.chunks)):
            piece = Roi(Coordinate(corner), finer.output.chunks).intersect(roi)
            target = (slice(None), *(piece - roi.offset).to_slices())
            block[target] = coarse[(slice(None), *piece.to_slices())].read().result()
        return block
