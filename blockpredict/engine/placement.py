"""Building a predictor on this process's device, with passes as large as fit there."""

import functools

import torch

from blockpredict.engine.budget import TileBudget
from blockpredict.engine.feeding import Feeder
from blockpredict.engine.mean_runner import MakeRunner, MeanRunner
from blockpredict.engine.mirrored_network import network_for
from blockpredict.engine.predictor import Predictor
from blockpredict.engine.regridded_runner import on_output_grid
from blockpredict.engine.resident import ResidentModel
from blockpredict.engine.sweep.check import SweepCheck
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.engine.sweep.runner import SweepRunner
from blockpredict.engine.tile_runner import TileRunner
from blockpredict.engine.transfer import Transfer
from blockpredict.machine.devices import cpu_tile_bytes, gpu_tile_bytes, most_tile_voxels
from blockpredict.plans import Plan
from blockpredict.volumes.conditioned import ConditionedVolume
from blockpredict.volumes.sources import Sources


def place_predictor(
    plan: Plan,
    sources: Sources,
    device: str,
    sharers: int = 1,
    resident: ResidentModel | None = None,
) -> Predictor:
    """Return a predictor on a device that `sharers` workers use. It loads the model if need be."""
    transfer = Transfer(torch.device(device))
    runner = place_runner(plan, sources, transfer, sharers, resident)
    placed = on_output_grid(runner, plan, transfer.device)
    predictor = Predictor(plan, sources.mask_on(plan), placed, transfer)
    if isinstance(runner, SweepRunner | MeanRunner):
        runner.note = lambda text: predictor.note(text)
    return predictor


def place_runner(
    plan: Plan,
    sources: Sources,
    transfer: Transfer,
    sharers: int = 1,
    resident: ResidentModel | None = None,
) -> SweepRunner | TileRunner | MeanRunner:
    """Return a runner on the device of `transfer`, which sweeps if it can.

    Its regions are the model's voxels, whatever `output.grid` is.
    """
    device = transfer.device
    resident = resident or ResidentModel.load(plan, sources, device)
    network = resident.network

    def sweep_or_tiles(plan: Plan, feeder: Feeder, budget: TileBudget) -> SweepRunner | TileRunner:
        if resident.swept:
            resident.swept = resident.swept.for_job(plan, feeder)
        elif resident.graph:
            resident.swept = SweptModel(plan, resident.graph, feeder, device)
        tiles = TileRunner(plan, network, feeder, budget)
        if resident.swept is None or tiles.shares_batches:
            return tiles
        check = SweepCheck(plan, resident.swept, network, feeder, budget)
        return SweepRunner(plan, resident.swept, check, tiles)

    return _on_views(plan, sources, transfer, sharers, sweep_or_tiles)


def place_tile_runner(
    plan: Plan, sources: Sources, transfer: Transfer, sharers: int = 1
) -> SweepRunner | TileRunner | MeanRunner:
    """Load the model onto the device of `transfer`, and return a runner that uses tiles."""
    network = network_for(plan, sources.model_for(str(transfer.device)), transfer.device)

    def tiles(plan: Plan, feeder: Feeder, budget: TileBudget) -> TileRunner:
        return TileRunner(plan, network, feeder, budget)

    return _on_views(plan, sources, transfer, sharers, tiles)


def _on_views(
    plan: Plan, sources: Sources, transfer: Transfer, sharers: int, make_runner: MakeRunner
) -> SweepRunner | TileRunner | MeanRunner:
    """Return one runner, or the mean of one for each flip and plane."""
    make_budget = functools.partial(
        _tile_budget, device=transfer.device, sharers=sharers, beside=plan.bytes_beside_tiles
    )
    volumes = [
        v.as_planned(plan) if isinstance(v, ConditionedVolume) else v for v in sources.inputs
    ]
    plan = plan.on_model_grid
    feeder = Feeder(plan, volumes, transfer)
    if plan.planes.averages:
        return MeanRunner(plan, feeder, make_budget, make_runner)
    return make_runner(plan, feeder, make_budget(plan))


def _tile_budget(plan: Plan, device: torch.device, sharers: int, beside: int) -> TileBudget:
    """Return a budget for the memory that is left. The weights must be on the device already."""
    budget = TileBudget(plan, most_voxels=0, on_cpu=device.type == "cpu")
    fitting = functools.partial(most_tile_voxels, plan.model.cost, plan.config.model.precision)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        weights = torch.cuda.memory_reserved(device)

        def room() -> int:
            free, total = torch.cuda.mem_get_info(device)
            free += torch.cuda.memory_reserved(device) - weights  # our own blocks and tiles
            return fitting(gpu_tile_bytes(min(free, total / sharers), beside))

        budget.follow(room)
    else:
        budget.voxels = fitting(cpu_tile_bytes(plan.config.workers, sharers))
    return budget


def describe_device(device: str) -> str:
    """Name a device for the user, with the GPU's model or the number of CPU threads."""
    if device.startswith("cuda"):
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})" if device == "cpu" else device
