"""The stage that runs the model."""

from functools import cached_property

from funlib.geometry import Coordinate, Roi

from blockpredict.engine.inference import Inference
from blockpredict.geometry.blocks import Flags
from blockpredict.geometry.planes import Planes
from blockpredict.machine.devices import planned_device
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.stages.output_stage import OutputStage, clipped_counter
from blockpredict.stages.stage import BlockProcessor, Guard, StageContext
from blockpredict.tasks.predict.block_time import block_timeout_seconds
from blockpredict.tasks.predict.clipping import ClippingGuard
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan

_FRAME_SHIFT = 2  # the most by which a cropped input's resampled voxels lie beside the whole one's


class PredictStage(OutputStage[PredictPlan]):
    """Applies the model to each block, and writes the finest level of every output."""

    needs_gpu = reads_input = skips_masked = True

    @cached_property
    def _inference(self) -> Inference:
        return inference_of(self.plan)

    @cached_property
    def _planes(self) -> Planes:
        return self._inference.planes

    def input_region(self, block: Roi, time: int) -> Roi:
        made, axes = self._inference.computed_for(block + self.plan.corner), self.plan.model.axes
        frame = (inference_of(self.plan, time) if time else self._inference).frame
        if frame:  # it has windows of its own, on voxels that may be shifted
            own = (axes[frame.how.order.index(axis)] for axis in range(3))
            sides = (a.min_size if a.is_fixed else max(a.context) + a.step for a in own)
            reach = Coordinate(side + _FRAME_SHIFT for side in sides)
            return made.grow(reach, reach)
        windows = map(self._planes.window, range(3), made.begin, made.end)
        begin, end = map(Coordinate, zip(*windows, strict=True))
        return Roi(begin, end - begin)

    @property
    def counters(self) -> tuple[str, ...]:
        """The voxels inside the mask, and the clipped values of each output that has a range."""
        clipped = [clipped_counter(i) for i, out in enumerate(self.plan.outputs) if out.range]
        return ("voxels", *clipped) if clipped else ()

    def guard(self, record: BlockRecord, masked: Flags) -> Guard:
        return ClippingGuard(self.plan, self.counters, record, masked)

    @property
    def block_bytes(self) -> int:
        return self.plan.block_bytes + self._inference.slab_input_bytes

    @property
    def working_bytes(self) -> int:
        return self._inference.sum_bytes * (planned_device(self.plan.config.workers) == "cpu")

    def timeout_seconds(self) -> float:
        return block_timeout_seconds(self.plan)

    def open(self, context: StageContext) -> BlockProcessor:
        from blockpredict.tasks.predict.processor import PredictProcessor  # torch takes seconds

        return PredictProcessor(self, context)
