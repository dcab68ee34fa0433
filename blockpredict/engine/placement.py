"""Building a predictor on this process's device, with passes as large as fit there."""

import functools
from collections.abc import Sequence

import torch

from blockpredict.engine.budget import TileBudget
from blockpredict.engine.feeding import Feeder
from blockpredict.engine.inference import Inference
from blockpredict.engine.mean_runner import MeanRunner
from blockpredict.engine.predictor import Predictor
from blockpredict.engine.regridded_runner import on_output_grid
from blockpredict.engine.resident import ResidentModel
from blockpredict.engine.sweep.check import SweepCheck
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.engine.sweep.runner import SweepRunner
from blockpredict.engine.tile_runner import TileRunner
from blockpredict.engine.transfer import Transfer
from blockpredict.machine.devices import cpu_tile_bytes, gpu_tile_bytes, most_tile_voxels
from blockpredict.volumes.conditioned import ConditionedVolume
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.volume import Volume


def place_predictor(
    inference: Inference,
    volumes: Sequence[Volume],
    mask: Mask | None,
    resident: ResidentModel,
    sharers: int = 1,
) -> Predictor:
    """Return a predictor on the model's device, which `sharers` workers use."""
    transfer = Transfer(resident.network.device)
    runner = place_runner(inference, volumes, resident, transfer, sharers)
    predictor = Predictor(
        inference, mask, on_output_grid(runner, inference, transfer.device), transfer
    )
    if isinstance(runner, SweepRunner | MeanRunner):
        runner.note = lambda text: predictor.note(text)
    return predictor


def place_runner(
    inference: Inference,
    volumes: Sequence[Volume],
    resident: ResidentModel,
    transfer: Transfer,
    sharers: int = 1,
) -> SweepRunner | TileRunner | MeanRunner:
    """Return a runner that sweeps if it can, or the mean of one for each flip and plane.

    Its regions are the model's voxels, whatever `output.grid` is.
    """
    device, network = transfer.device, resident.network

    def sweep_or_tiles(
        inference: Inference, feeder: Feeder, budget: TileBudget
    ) -> SweepRunner | TileRunner:
        if resident.swept:
            resident.swept = resident.swept.for_job(inference, feeder)
        elif resident.graph:
            resident.swept = SweptModel(inference, resident.graph, feeder, device)
        tiles = TileRunner(inference, network, feeder, budget)
        if resident.swept is None or tiles.shares_batches:
            return tiles
        check = SweepCheck(inference, resident.swept, network, feeder, budget)
        return SweepRunner(inference, resident.swept, check, tiles)

    make_budget = functools.partial(
        _tile_budget, device=transfer.device, sharers=sharers, beside=inference.bytes_beside_tiles
    )
    if isinstance(first := volumes[0], ConditionedVolume):
        fed = inference.framed.inputs[0]
        volumes = [first.as_planned(fed.facts, inference.conditioning, fed.normalization)]
    inference = inference.on_model_grid
    feeder = Feeder(inference, volumes, transfer)
    if inference.planes.averages:
        return MeanRunner(inference, feeder, make_budget, sweep_or_tiles)
    return sweep_or_tiles(inference, feeder, make_budget(inference))


def _tile_budget(
    inference: Inference, device: torch.device, sharers: int, beside: int
) -> TileBudget:
    """Return a budget for the memory that is left. The weights must be on the device already."""
    budget = TileBudget(inference, most_voxels=0, on_cpu=device.type == "cpu")
    fitting = functools.partial(
        most_tile_voxels, inference.model.cost, inference.settings.precision
    )
    if device.type == "cuda":
        torch.cuda.empty_cache()
        weights = torch.cuda.memory_reserved(device)

        def room() -> int:
            free, total = torch.cuda.mem_get_info(device)
            free += torch.cuda.memory_reserved(device) - weights  # our own blocks and tiles
            return fitting(gpu_tile_bytes(min(free, total / sharers), beside))

        budget.follow(room)
    else:
        budget.voxels = fitting(cpu_tile_bytes(inference.workers, sharers))
    return budget


def describe_device(device: str) -> str:
    """Name a device for the user, with the GPU's model or the number of CPU threads."""
    if device.startswith("cuda"):
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})" if device == "cpu" else device
