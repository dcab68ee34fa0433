"""The stages that make the lower levels of a pyramid, each from the level before it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorstore as ts
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.arrays import Outputs
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.output_stage import Arrays, OutputStage
from blockpredict.stages.stage import BlockProcessor, StageContext, Written, coarser


@dataclass(frozen=True, eq=False, kw_only=True)
class Downsample(OutputStage[Plan]):
    """Makes one level of each OME-Zarr output: by the mean, or by the mode for labels."""

    finer: OutputStage[Plan]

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
            finer=finer,
        )

    def masked(self, outside: Flags) -> Flags:
        (finer,) = self.needs
        return ~finer.affects(finer.stage.blocks.cells(~finer.stage.masked(outside))).ravel()

    def open(self, context: StageContext) -> BlockProcessor:
        return _Downsampler(self, context.time)


class _Downsampler(BlockProcessor):
    """Makes a block one slab at a time."""

    def __init__(self, stage: Downsample, time: int) -> None:
        plan, level = stage.plan, stage.product.level
        self._stage, self._factors = stage, Coordinate(plan.levels[level].factors)
        self._outputs = Outputs(plan, level, time)
        self._reader, self._time = stage.finer.reader, time
        self._whole = Roi((0, 0, 0), stage.finer.blocks.shape)

    def compute(self, block: int, before_pass: Callable[[int], None]) -> dict[int, int]:
        """Write each slab before the next is read, and return the checksums."""
        slabs, checksums = self._stage.slabs(block), dict[int, int]()
        for number, roi in enumerate(slabs):
            before_pass(len(slabs) - 1 - number)
            values = [self._downsampled(array.output, roi) for array in self._outputs.arrays]
            checksums |= self._outputs.write(roi, values)
            del values
        return checksums

    def write(self, index: int, result: dict[int, int]) -> Written:
        return Written(result)

    def _downsampled(self, output: OutputPlan, roi: Roi) -> NDArray[Any]:
        method: Literal["mode", "mean"] = "mode" if output.is_labels else "mean"
        block = np.empty((math.prod(output.stored_channels), *roi.shape), output.dtype)
        # A chunk at a time, since the source is up to eight times the slab.
        for corner in itertools.product(*map(range, roi.begin, roi.end, output.chunks)):
            piece = Roi(Coordinate(corner), output.chunks).intersect(roi)
            source = (piece * self._factors).intersect(self._whole)
            finer = ts.array(self._reader.read(output, source, self._time), copy=False)
            target = (slice(None), *(piece - roi.offset).to_slices())
            block[target] = ts.downsample(finer, [1, *self._factors], method).read().result()
        return block
