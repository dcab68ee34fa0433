"""The stage that calibrates the model, once for each time point, and stores that by the plan."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from funlib.geometry import Roi

from blockpredict.engine.calibration import Calibration
from blockpredict.engine.inference import Inference
from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.machine.devices import take_device
from blockpredict.stages.small_files import FileWriter, SmallFiles
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext
from blockpredict.tasks.predict.block_time import calibration_timeout_seconds
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.reach import needed_input
from blockpredict.tasks.predict.sources import PredictSources
from blockpredict.volumes.sources import Sources

if TYPE_CHECKING:
    from blockpredict.engine.sample_tiles import Sample


@dataclass(frozen=True, eq=False, kw_only=True)
class CalibrationStage(Stage[PredictPlan]):
    """Runs the model on sample tiles. Every block of a time point is made from the result."""

    needs_gpu = samples_input = True

    product: SmallFiles

    @classmethod
    def of(cls, plan: PredictPlan) -> "CalibrationStage":
        blocks = BlockGrid(plan.shape, plan.shape, plan.time_count)
        files = SmallFiles(plan, "calibration", ".npz")
        return cls(plan=plan, name="calibration", title="Calibration", blocks=blocks, product=files)

    def input_region(self, block: Roi, time: int) -> Roi:
        return needed_input(self.plan, block + self.plan.corner)

    def timeout_seconds(self) -> float:
        return calibration_timeout_seconds(self.plan)

    def describe_block(self, index: int) -> str:
        return "the model's calibration" + f" at t {index}" * bool(self.plan.time_points)

    def stored_sample(self, time: int) -> str | None:
        stored = self.stored(time)
        return stored.sample if stored else None

    def present_sample(self, sources: Sources, time: int) -> str:
        try:
            return self._sample(sources, time).digest
        except StopRunError:  # there is none now
            return ""

    def stored(self, time: int) -> Calibration | None:
        try:
            return Calibration.from_bytes(self.product.file(time).read_bytes())
        except FileNotFoundError:
            return None
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise StopRunError(
                f"{self.product.file(time)} is damaged. Restore it. Or delete it, and the blocks "
                "that were made from it are done again."
            ) from error

    def measure(
        self,
        sources: PredictSources,
        time: int,
        device: str,
        before_pass: Callable[[int], None] = lambda _: None,
    ) -> Calibration:
        """Calibrate in this process. A stored result for the same sample stays as it is."""
        import torch  # it takes seconds

        from blockpredict.engine.calibrating import calibrate

        sample, stored = self._sample(sources, time), self.stored(time)
        if stored and stored.sample == sample.digest:
            return stored
        model = sources.model_for(device, self.plan.model)
        inference = inference_of(self.plan, time)
        return calibrate(inference, model, sample, torch.device(device), before_pass)

    def open(self, context: StageContext) -> BlockProcessor:
        from blockpredict.tasks.predict.threads import limit_threads  # torch takes seconds

        sources = cast(PredictSources, context.sources)
        sources.check_volumes(self.plan)
        sources.kept.pop("model", None)  # to make room; it has another calibration, if any
        limit_threads(self.plan, context.slot)
        device, _ = take_device(context.slot)

        def measure(time: int, before_pass: Callable[[int], None]) -> bytes:
            return self.measure(sources, time, device, before_pass).to_bytes()

        return _Calibrator(self.product, measure)

    def _sample(self, sources: Sources, time: int) -> "Sample":
        from blockpredict.engine.sample_tiles import sample_tiles  # torch takes seconds

        volumes, mask = sources.at(self.plan, time).inputs, sources.mask_on(self.plan)
        return sample_tiles(inference_of(self.plan, time), volumes, mask)


class _Calibrator(FileWriter):
    computes_alone = True


def calibrated_inference(
    plan: PredictPlan, sources: PredictSources, time: int, device: str | None
) -> Inference:
    """Return `inference_of` with its calibration. If none is stored, measure on `device`."""
    inference = inference_of(plan, time)
    if not plan.config.model.is_calibrated:
        return inference
    stage = CalibrationStage.of(plan)
    calibration = stage.stored(time) or (device and stage.measure(sources, time, device))
    if not calibration:
        raise StopRunError(f"{stage.product.file(time)} was deleted during the run.")
    return replace(inference, calibration=calibration)
