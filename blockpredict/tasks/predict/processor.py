"""The predict stage in a worker: the model on its device, between the inputs and the outputs."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from blockpredict.engine import build
from blockpredict.engine.model_cache import CachedModel
from blockpredict.engine.predictor import Prepared
from blockpredict.engine.slabs import Computed
from blockpredict.engine.torch_flags import computing
from blockpredict.machine.devices import Slot, take_device
from blockpredict.plans import Plan
from blockpredict.runfolder.clip_counts import ClipCounts
from blockpredict.runfolder.mask_record import MaskRecord
from blockpredict.stages.output_stage import BlockWriter, OutputStage, WritesBehind
from blockpredict.stages.stage import BlockProcessor, StageContext
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.volumes.sources import Sources

# Per voxel. Beside so light a model, compression needs half of the cores.
_LIGHT_FLOPS = 100
_TORCH_THREADS = torch.get_num_threads()  # before any job has lowered it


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
    last: Computed = field(init=False)


class PredictProcessor(BlockProcessor):
    """Hands each block to the engine, and writes each slab that comes back."""

    computes_alone = True

    def __init__(self, stage: OutputStage, context: StageContext) -> None:
        plan = stage.plan
        self._stage, self._precision = stage, plan.config.model.precision
        self._inference = inference_of(plan, plan.point)
        _limit_threads(plan, context.slot)
        device, sharers = take_device(context.slot)
        self._owns_sources = context.sources is None
        self._sources = context.sources or Sources(plan.config, device)
        if self._owns_sources:
            self._sources.check_volumes(plan)
        model = self._cached_model(context.kept, torch.device(device))
        self._mask = self._sources.mask_on(plan)
        self._mask_record = MaskRecord(context.folder, plan)
        with computing(self._precision):
            self._predictor = build.build_predictor(
                self._inference, self._sources.inputs, self._mask, model, sharers, context.note
            )
        self._writer = BlockWriter(stage, context.folder, self._predictor.device.type)
        self._clip_counts = ClipCounts(context.folder, plan)
        self.device = build.describe_device(device)

    def _cached_model(self, kept: dict[str, Any], device: torch.device) -> CachedModel:
        """Return the model of the job before, if it is the same. Otherwise load this job's."""
        plan = self._stage.plan
        if not ("model" in kept and kept["model"].serves(self._inference, device)):
            kept.pop("model", None)  # first, to make room
            if self._owns_sources:
                # This loads the model's file, which may set torch's flags as for training.
                self._sources.check_model(plan)
            with computing(self._precision):
                model = self._sources.model_for(str(device))
                kept["model"] = CachedModel.load(self._inference, model, device)
        cached: CachedModel = kept["model"]
        return cached

    def read(self, index: int) -> _Block:
        if self._mask:
            self._mask_record.check_block(self._mask, index)
        return _Block(index, self._predictor.read(*self._stage.slabs(index)))

    def compute(self, block: _Block, before_pass: Callable[[int], None]) -> _Result:
        result = _Result(sum(slab.wanted_voxels for slab in block.prepared.slabs))

        def store(slab: Computed) -> None:
            result.clipped.append(slab.clipped)
            result.writes.add(functools.partial(self._write_slab, block.index, slab))

        try:
            with computing(self._precision):
                result.last = self._predictor.compute(block.prepared, before_pass, store)
        except BaseException:
            result.writes.wait()  # the block is about to go to another worker
            raise
        return result

    def write(self, index: int, result: _Result) -> list[int]:
        try:
            self._write_slab(index, result.last)
        finally:
            result.writes.wait()
        result.writes.raise_errors()
        clipped = [sum(each) for each in zip(*result.clipped, result.last.clipped, strict=True)]
        plan = self._stage.plan
        if any(output.range for output in plan.outputs):
            in_stage = plan.point * len(self._stage.grid) + index
            self._clip_counts.record(in_stage, result.voxels, clipped)
        return clipped

    def _write_slab(self, index: int, slab: Computed) -> None:
        values = self._predictor.fetch(slab)
        slab.blocks.clear()  # frees the device's memory while storage is waited for
        self._writer.write(index, slab.number, values)

    def device_fault(self, block: _Block | None) -> str | None:
        if block is None:
            return self._predictor.fault_of_transfer()
        with computing(self._precision):
            return self._predictor.fault_of_device()

    def recovered_from(self, error: Exception) -> bool:
        return self._predictor.made_room_after(error)

    def close(self) -> None:
        if self._owns_sources:
            self._sources.close()


def _limit_threads(plan: Plan, slot: Slot) -> None:
    if slot.threads and "OMP_NUM_THREADS" not in os.environ:
        threads = min(slot.threads, _TORCH_THREADS)
        light = plan.model.cost.flops_per_voxel < _LIGHT_FLOPS
        torch.set_num_threads(max(1, threads // 2) if light else threads)
