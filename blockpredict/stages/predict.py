"""The stage that runs the model."""

from collections.abc import Sequence
from typing import Any

from blockpredict.plans.plan import Plan
from blockpredict.stages.block_time import block_timeout_seconds
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext


class Predict(OutputStage):
    """Applies the model to each block, and writes the finest level of every output."""

    needs_gpu = True

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        return [cls(plan=plan, number=len(earlier), name="s0", title="Blocks", grid=plan.grid())]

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
        from blockpredict.stages.predict_processor import PredictProcessor  # torch takes seconds

        return PredictProcessor(self, context)
