"""The predict stage in a worker: the model on its device, between the inputs and the outputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import torch

from blockpredict.engine import build
from blockpredict.engine.kernels.choices import keeping_choices_in
from blockpredict.engine.model_cache import CachedModel
from blockpredict.engine.predictor import Prepared
from blockpredict.engine.slabs import Computed
from blockpredict.engine.torch_flags import computing
from blockpredict.machine.devices import take_device
from blockpredict.outputs.arrays import Outputs
from blockpredict.runfolder.folder import state_folder
from blockpredict.stages.output_stage import OutputStage, WritesBehind, clipped_counter
from blockpredict.stages.stage import BlockProcessor, StageContext, Written
from blockpredict.tasks.predict.calibration import calibrated_inference
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.sources import PredictSources
from blockpredict.tasks.predict.threads import limit_threads


@dataclass(frozen=True)
class _Block:
    """A block on its way through a worker."""

    index: int
    prepared: Prepared


@dataclass
class _Result:
    """A computed block: the writes of its earlier slabs, and its last slab."""

    voxels: int  # inside the mask
    writes: WritesBehind = field(default_factory=WritesBehind)
    clipped: list[list[int]] = field(default_factory=list)  # for each slab and output
    checksums: dict[int, int] = field(default_factory=dict)
    last: Computed = field(init=False)


class PredictProcessor(BlockProcessor):
    """Hands each block to the engine, and writes each slab that comes back."""

    computes_alone = True

    def __init__(self, stage: OutputStage[PredictPlan], context: StageContext) -> None:
        plan, sources = stage.plan, cast(PredictSources, context.sources)
        self._stage, self._precision = stage, plan.config.model.precision
        self._inference = calibrated_inference(plan, sources, context.time, None)
        limit_threads(plan, context.slot)
        device, sharers = take_device(context.slot)
        cached = self._cached_model(sources, torch.device(device))
        with computing(self._precision):
            self._predictor = build.build_predictor(
                self._inference,
                sources.inputs,
                sources.mask_on(plan),
                cached,
                sharers,
                context.note,
            )
        self._choices = state_folder(plan) / "algorithms.txt"
        self._outputs = Outputs(plan, 0, context.time)
        self.device = build.describe_device(device)
        self.device_type = self._predictor.device.type

    def _cached_model(self, sources: PredictSources, device: torch.device) -> CachedModel:
        """Return the model of the job before, if it is the same. Otherwise load this job's."""
        kept = sources.kept
        if not ("model" in kept and kept["model"].serves(self._inference, device)):
            kept.pop("model", None)  # first, to make room
            # Loading runs the model's file, which may set torch's flags as for training.
            model = sources.model_for(str(device), self._inference.model)
            with computing(self._precision):
                kept["model"] = CachedModel.load(self._inference, model, device)
        cached: CachedModel = kept["model"]
        return cached

    def read(self, index: int) -> _Block:
        return _Block(index, self._predictor.read(*self._stage.slabs(index)))

    def compute(self, block: _Block, before_pass: Callable[[int], None]) -> _Result:
        result = _Result(sum(slab.wanted_voxels for slab in block.prepared.slabs))

        def store(slab: Computed) -> None:
            result.clipped.append(slab.clipped)
            result.writes.add(functools.partial(self._write_slab, block.index, result, slab))

        try:
            with computing(self._precision), keeping_choices_in(self._choices):
                result.last = self._predictor.compute(block.prepared, before_pass, store)
        except BaseException:
            result.writes.wait()  # the block is about to go to another worker
            raise
        return result

    def write(self, index: int, result: _Result) -> Written:
        try:
            self._write_slab(index, result, result.last)
        finally:
            result.writes.wait()
        result.writes.raise_errors()
        clipped = [sum(each) for each in zip(*result.clipped, result.last.clipped, strict=True)]
        counts = {clipped_counter(output): count for output, count in enumerate(clipped)}
        return Written(result.checksums, {"voxels": result.voxels, **counts})

    def _write_slab(self, index: int, result: _Result, slab: Computed) -> None:
        values = self._predictor.fetch(slab)
        slab.blocks.clear()  # frees the device's memory while storage is waited for
        result.checksums.update(self._outputs.write(self._stage.slabs(index)[slab.number], values))

    def device_fault(self, block: _Block | None) -> str | None:
        if block is None:
            return self._predictor.fault_of_transfer()
        with computing(self._precision):
            return self._predictor.fault_of_device()

    def recovered_from(self, error: Exception) -> bool:
        return self._predictor.made_room_after(error)
