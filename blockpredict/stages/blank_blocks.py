"""Writing zeros for masked blocks, in formats whose readers fail at a missing file."""

import math
from dataclasses import dataclass

import numpy as np

from blockpredict.config import is_url
from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.arrays import Outputs
from blockpredict.outputs.store import store_of, stored_level
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.stages.output_stage import MOST_BLOCKS_AT_A_GLANCE, OutputStage
from blockpredict.stages.product import Product
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext, Written, same_blocks


@dataclass(frozen=True, eq=False)
class _Files(Product):
    plan: Plan
    outputs: list[OutputPlan]
    level: int

    @property
    def path(self) -> str:
        return " or ".join(output.array_path(self.level) for output in self.outputs)

    def missing(self, record: BlockRecord, thorough: bool) -> Flags:
        missing, none = np.zeros(record.count, bool), np.empty(0, int)
        for output in self.outputs if thorough or record.count <= MOST_BLOCKS_AT_A_GLANCE else ():
            if not is_url(output.path):
                files = stored_level(self.plan, output, self.level)
                missing[files.blocks_lacking_files(none, none)] = True
        return missing


@dataclass(frozen=True, eq=False, kw_only=True)
class BlankBlocks(Stage[Plan]):
    """Writes the blocks of one level that its own stage skips, and skips the others."""

    product: _Files
    source: OutputStage[Plan]

    @classmethod
    def of(cls, source: OutputStage[Plan]) -> "BlankBlocks | None":
        plan, level = source.plan, source.level
        outputs = [o for o in plan.outputs_at(level) if store_of(o).needs_blank_files]
        if not (plan.mask and outputs):
            return None
        return cls(
            plan=plan,
            name=f"zeros-s{level}",
            title=f"Zeros s{level}",
            blocks=source.blocks,
            product=_Files(plan, outputs, level),
            needs=(same_blocks(source),),
            source=source,
        )

    def masked(self, outside: Flags) -> Flags:
        return ~self.source.masked(outside)

    def open(self, context: StageContext) -> BlockProcessor:
        return _Writer(self, context.time)


class _Writer(BlockProcessor):
    def __init__(self, stage: BlankBlocks, time: int) -> None:
        self._stage, self._outputs = stage, Outputs(stage.plan, stage.source.level, time)

    def write(self, index: int, result: int) -> Written:
        for roi in self._stage.source.slabs(index):
            self._outputs.check_run_id()
            for array in self._outputs.arrays:
                if (output := array.output) in self._stage.product.outputs:
                    shape = (math.prod(output.stored_channels), *roi.shape)
                    array.write(roi, np.zeros(shape, output.dtype))
        return Written()
