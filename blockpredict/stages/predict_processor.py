"""The predict stage in a worker: the model on its device, between the inputs and the outputs."""

import os
from collections.abc import Callable

import torch

from blockpredict.engine import placement
from blockpredict.engine.predictor import Computed, Prepared
from blockpredict.engine.process import computing
from blockpredict.engine.sources import Sources
from blockpredict.machine.devices import Slot, take_device
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.mask_record import MaskRecord
from blockpredict.stages.output_stage import BlockWriter, OutputStage
from blockpredict.stages.stage import BlockProcessor, StageContext

# Per voxel. Beside so light a model, compression needs half of the cores.
_LIGHT_FLOPS = 100
_TORCH_THREADS = torch.get_num_threads()  # before any job has lowered it


class PredictProcessor(BlockProcessor):
    """Hands each block to the engine, and writes what comes back."""

    computes_alone = True

    def __init__(self, stage: OutputStage, context: StageContext) -> None:
        plan = stage.plan
        self._stage, self._precision = stage, plan.config.model.precision
        _limit_threads(plan, context.slot)
        device, sharers = take_device(context.slot)
        self._owns_sources = context.sources is None
        self._sources = context.sources or Sources(plan.config, device)
        if self._owns_sources:
            # This loads the model's file, which may set torch's flags as for training.
            self._sources.check_against(plan)
        with computing(self._precision):
            self._predictor = placement.place_predictor(plan, self._sources, device, sharers)
        self._predictor.note = context.note
        self._mask, self._mask_record = (
            self._sources.mask_on(plan),
            MaskRecord(context.folder, plan),
        )
        self._writer = BlockWriter(stage, context.folder, self._predictor.device.type)
        self.device = placement.describe_device(device)

    def read(self, index: int) -> Prepared:
        if self._mask:
            self._mask_record.check_block(self._mask, index)
        return self._predictor.read(self._stage.grid.roi(index))

    def compute(self, block: Prepared, before_pass: Callable[[int], None]) -> Computed:
        with computing(self._precision):
            return self._predictor.compute(block, before_pass)

    def write(self, index: int, result: Computed) -> list[int]:
        self._writer.write(index, self._predictor.fetch(result))
        return result.clipped

    def device_fault(self, block: Prepared | None) -> str | None:
        if block is None:
            return self._predictor.fault_of_transfer()
        with computing(self._precision):
            return self._predictor.fault_of_device(block)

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
