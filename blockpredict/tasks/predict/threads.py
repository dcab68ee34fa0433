"""How many threads torch gets in a worker."""

import os

import torch

from blockpredict.machine.devices import Slot
from blockpredict.tasks.predict.plan import PredictPlan

# Per voxel. Beside so light a model, compression needs half of the cores.
_LIGHT_FLOPS = 100
_TORCH_THREADS = torch.get_num_threads()  # before any job has lowered it


def limit_threads(plan: PredictPlan, slot: Slot) -> None:
    """Give torch this worker's share of the cores."""
    if slot.threads and "OMP_NUM_THREADS" not in os.environ:
        threads = min(slot.threads, _TORCH_THREADS)
        light = plan.model.cost.flops_per_voxel < _LIGHT_FLOPS
        torch.set_num_threads(max(1, threads // 2) if light else threads)
