"""The stage that runs the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from funlib.geometry import Roi

from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext
from blockpredict.tasks.predict.block_time import block_timeout_seconds

_FRAME_SHIFT = 2  # the most by which a cropped input's resampled voxels lie beside the whole one's


class Predict(OutputStage):
    """Applies the model to each block, and writes the finest level of every output."""

    needs_gpu = True

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        if plan.config.segment:
            return []
        return [cls(plan=plan, number=len(earlier), name="s0", title="Blocks", grid=plan.grid())]

    def blocks_seeing(self, roi: Roi) -> Flags:
        along, planes = [], self.plan.planes
        frames = [f for point in range(self.plan.time_count) if (f := self.plan.at(point).frame)]
        for axis in range(3):
            first, side = self.plan.begin[axis], self.grid.block_shape[axis]
            last = first + self.grid.shape[axis]
            spans = [(b, min(b + side, last)) for b in range(first, last, side)]
            if self.plan.regridding:
                spans = [self.plan.regridding[axis].source(*span) for span in spans]
            windows = [planes.window(axis, *span) for span in spans]
            if frames:  # each has windows of its own, on voxels that may be shifted
                sides = (self.plan.model.axes[f.how.order.index(axis)].min_size for f in frames)
                reach = max(sides) + _FRAME_SHIFT
                windows = [(b - reach, e + reach) for b, e in spans]
            length = self.plan.inputs[0].facts.shape[axis]
            # Padding may mirror voxels from as far inside as the window reaches outside.
            mirrored = [(min(b, 2 * length - 1 - e), max(e, 1 - b)) for b, e in windows]
            along.append([b < roi.end[axis] and roi.begin[axis] < e for b, e in mirrored])
        z, y, x = np.ix_(*(np.flatnonzero(flags) for flags in along))
        seeing = np.zeros(self.grid.counts, bool)
        seeing[z, y, x] = True
        return seeing.ravel()

    def fingerprint(self) -> dict[str, Any]:
        factory = self.plan.config.model.factory
        return {
            # Two classes of one file can share their weights, and so their hash. The file may move.
            "model.factory": factory and factory.rpartition(":")[2],
            "the hash of the model's weights and source": self.plan.model.digest,
        }

    def timeout_seconds(self) -> float:
        return block_timeout_seconds(self.plan)

    def open(self, context: StageContext) -> BlockProcessor:
        from blockpredict.tasks.predict.processor import PredictProcessor  # torch takes seconds

        return PredictProcessor(self, context)
