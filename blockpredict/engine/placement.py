"""A predictor on this process's device, with as large a tile as fits there."""

import functools

import torch

from blockpredict.engine.predictor import Predictor
from blockpredict.engine.sources import Sources
from blockpredict.machine.devices import cpu_tile_bytes, gpu_tile_bytes, most_tile_voxels
from blockpredict.plans.plan import Plan


def place_predictor(plan: Plan, sources: Sources, device: str, sharers: int = 1) -> Predictor:
    """`sharers` is the number of workers on this device."""
    target = torch.device(device)
    predictor = Predictor(plan, sources, target, tile_voxels=0)
    fitting = functools.partial(most_tile_voxels, plan.model.cost, plan.config.model.precision)
    if target.type == "cuda":
        torch.cuda.empty_cache()
        weights = torch.cuda.memory_reserved(target)

        def room() -> int:
            free, total = torch.cuda.mem_get_info(target)
            free += torch.cuda.memory_reserved(target) - weights  # our own blocks and tiles
            return fitting(gpu_tile_bytes(min(free, total / sharers), plan.bytes_beside_tiles))

        predictor.budget.follow(room)
    else:
        predictor.budget.voxels = fitting(cpu_tile_bytes(plan.config.workers, sharers))
    return predictor


def describe_device(device: str) -> str:
    if device.startswith("cuda"):
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})" if device == "cpu" else device
