"""Building a predictor on this process's device, with passes as large as fit there."""

import functools
import math
from collections.abc import Sequence

import torch
from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.feeding import Feeder, as_fed
from blockpredict.engine.inference import Inference
from blockpredict.engine.kernels.int8 import has_int8_arithmetic
from blockpredict.engine.memory import Memory, Note, memory_on
from blockpredict.engine.model_cache import CachedModel
from blockpredict.engine.network import Network
from blockpredict.engine.predictor import Predictor
from blockpredict.engine.runners.activate import ActivatingRunner
from blockpredict.engine.runners.augment import AugmentingRunner
from blockpredict.engine.runners.frame import FramedRunner
from blockpredict.engine.runners.interface import Runner
from blockpredict.engine.runners.regrid import RegriddedRunner
from blockpredict.engine.runners.sweeps import SweepRunner
from blockpredict.engine.runners.tile_choice import TileChooser
from blockpredict.engine.runners.tiles import TileRunner
from blockpredict.engine.runners.windows import CarryingRunner, WindowRunner
from blockpredict.engine.sweep.check import SweepCheck
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.engine.transfer import Transfer
from blockpredict.geometry.blocks import Triple
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.volume import Volume

_SMALL_IMAGE_PIXELS = 2**18


def build_predictor(
    inference: Inference,
    volumes: Sequence[Volume],
    mask: Mask | None,
    model: CachedModel,
    sharers: int = 1,
    note: Note = lambda _: None,
) -> Predictor:
    """Return a predictor on the model's device, which `sharers` workers use."""
    device, own = model.network.device, inference.on_model_grid
    if warning := emulation_warning(inference.settings.precision, device):
        note(warning)
    volumes = as_fed(inference, volumes)
    transfer, memory = Transfer(device), memory_on(device, inference, sharers, note)
    runner = _on_model_grid(own, model, Feeder(own, volumes, transfer), memory, note)
    runner = _on_output_grid(runner, inference, device)
    if inference.settings.overlap is not None:
        runner = CarryingRunner(runner, inference)
    on_noise = functools.partial(_pass_on_noise, own, model.network, memory)
    return Predictor(inference, mask, runner, transfer, memory, on_noise)


def _on_model_grid(
    inference: Inference, model: CachedModel, feeder: Feeder, memory: Memory, note: Note
) -> Runner:
    """Return a runner that sweeps if it can, or the mean of one for each flip and plane."""
    network, on_cpu = model.network, model.network.device.type == "cpu"

    def sweep_or_tiles(inference: Inference, chooser: TileChooser, feeder: Feeder) -> Runner:
        tiles = TileRunner(inference, network, feeder, memory, chooser)
        if inference.settings.overlap is not None:
            return WindowRunner(inference, tiles, network.device)
        if model.graph is None or _is_small_image(inference):
            return tiles
        if model.swept:
            model.swept = model.swept.for_job(inference, feeder)
        else:
            model.swept = SweptModel(inference, model.graph, feeder, network.device)
        check = SweepCheck(inference, model.swept, network, feeder, memory)
        return SweepRunner(inference, model.swept, check, tiles, memory, note)

    @functools.cache  # mirror images share their tiles' shapes
    def transposed(order: Triple) -> tuple[Inference, TileChooser]:
        turned = inference.transposed(order)
        return turned, TileChooser(turned, on_cpu)

    if not inference.planes.averages:
        return sweep_or_tiles(inference, TileChooser(inference, on_cpu), feeder)
    return AugmentingRunner(
        inference, feeder, lambda order, own: sweep_or_tiles(*transposed(order), own)
    )


def _is_small_image(inference: Inference) -> bool:
    """Whether the input is one small 2D tile, for which a sweep would only add its set-up."""
    is_small = math.prod(inference.input_shape) <= _SMALL_IMAGE_PIXELS
    return inference.ndim == 2 and is_small and not inference.planes.averages


def _on_output_grid(runner: Runner, inference: Inference, device: torch.device) -> Runner:
    """Return a runner whose regions are output voxels, given one of the model's."""
    maps, frame, logits = inference.framed.regridding, inference.frame, inference.model.logits
    runner = RegriddedRunner(runner, maps) if maps else runner
    if frame and logits:
        runner = FramedRunner(runner, frame, logits, device)
    return ActivatingRunner(runner, inference.outputs) if logits else runner


def _pass_on_noise(inference: Inference, network: Network, memory: Memory) -> list[Tensor]:
    """Run one pass on harmless input, of the size that a slab would get now."""
    chooser = TileChooser(inference, network.device.type == "cpu")
    tiling = chooser.tiling(Roi(inference.roi.begin, inference.slab_shape), memory.voxels)
    with network.uncompiled():
        return network(network.noise(tiling.shape))


def emulation_warning(precision: str, device: torch.device) -> str | None:
    """Return a warning if a device has no arithmetic of its own for a precision."""
    if precision == "int8" and not has_int8_arithmetic():
        return (
            "This CPU only emulates int8, which is slower than float32: it needs x86 with VNNI. "
            "Remove model.precision, and start again with --overwrite."
        )
    on_gpu = precision == "bfloat16" and device.type == "cuda"
    if not on_gpu or torch.cuda.get_device_capability(device)[0] >= 8:
        return None
    return (
        f"{torch.cuda.get_device_name(device)} only emulates bfloat16, which is slow. "
        "Set model.precision to float16, and start again with --overwrite."
    )


def describe_device(device: str) -> str:
    """Name a device for the user, with the GPU's model or the number of CPU threads."""
    if device.startswith("cuda"):
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})" if device == "cpu" else device
