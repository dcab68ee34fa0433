"""Measuring a model on sample tiles, and giving it the result."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from blockpredict.config.user_code import exit_as_error
from blockpredict.engine.calibration import Calibration, Measured
from blockpredict.engine.inference import Inference
from blockpredict.engine.kernels.int8_layers import measure_ranges
from blockpredict.engine.kernels.onednn import fast_convolutions
from blockpredict.engine.sample_tiles import Sample
from blockpredict.engine.torch_flags import rounding_as
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.models.attributes import move_attributes
from blockpredict.models.fixed_norms import FixedNorms
from blockpredict.models.loaded import LoadedModel

# Yields the inputs of a member for each sample tile, on its device. It may be called again.
Tiles = Callable[[], Iterator[list[Tensor]]]
# A small sample will do for int8, since a range that is too narrow only costs time.
_COSTLY_FLOPS, _MOST_SKIPPED, _LEAST_OUTPUTS = 2e10, 8, 16


def calibrate(
    inference: Inference,
    model: LoadedModel,
    sample: Sample,
    device: torch.device,
    before_pass: Callable[[int], None] = lambda _: None,
) -> Calibration:
    """Measure each member in float32. The caller must not use the model again."""

    def tiles() -> Iterator[list[Tensor]]:
        for done, inputs in enumerate(sample.tiles):
            before_pass(len(sample.tiles) - done - 1)
            fed = inputs if inference.model.ndim == 3 else [x[:, :, 0] for x in inputs]
            # Copies, since a model may change its input in place.
            yield [torch.cat([x] * (model.batch_size or 1)).to(device) for x in fed]

    model.calibrate(inference.model.statistics)
    members = []
    with torch.no_grad(), rounding_as("float32"), fast_convolutions(device), exit_as_error():
        for member in model.members:
            try:
                members.append(_measured(inference, member, tiles, device))
            except Exception:
                # Only now, since a model that runs may be keeping some on the CPU on purpose.
                if not move_attributes(member, device):
                    raise
                members.append(_measured(inference, member, tiles, device))
            member.cpu()
    return Calibration(sample.digest, tuple(members))


def _measured(
    inference: Inference, member: torch.nn.Module, tiles: Tiles, device: torch.device
) -> Measured:
    """Take each measurement that the settings ask for, on the net as those before it leave it."""
    measured = Measured()
    member.to(device)
    if isinstance(member, FixedNorms):
        measured |= member.measure(tiles())
        member.fix(measured)
        member.to(device)
    if inference.settings.precision == "int8":
        measured |= _int8_ranges(inference.model, member, tiles)
    return measured


def _int8_ranges(model: ModelInfo, member: torch.nn.Module, tiles: Tiles) -> Measured:
    """Measure a typical tile as if at the volume's edge. Unless passes are costly, add others."""
    assert model.sample_shape
    every = 1 + int(model.cost.flops(model.sample_shape) / _COSTLY_FLOPS)
    is_costly, middle = every >= _MOST_SKIPPED, list[slice]()
    for axis, side in zip(model.axes, model.sample_shape, strict=True):
        kept = min(side, axis.size_for(_LEAST_OUTPUTS)) if is_costly and axis.shrink else side
        middle.append(slice((side - kept) // 2, (side + kept) // 2))

    def middles(start: int, step: int) -> Iterator[list[Tensor]]:
        for inputs in itertools.islice(tiles(), start, None, step):
            yield [x[:, :, *middle[-model.ndim :]].contiguous() for x in inputs]

    order = np.argsort([float(inputs[0].std()) for inputs in middles(0, 1)], kind="stable")
    typical = next(middles(int(order[len(order) // 2]), 1))
    ranges = measure_ranges(member, [list(map(_with_padding, typical))])
    for name, (low, high) in measure_ranges(member, [] if is_costly else middles(0, every)).items():
        lower, higher = ranges.get(name, (low, high))
        ranges[name] = np.array([min(low, lower), max(high, higher)])
    return ranges


def _with_padding(tile: Tensor) -> Tensor:
    """Return a tile that is half empty, as at the volume's edge, where features are strongest."""
    tile[..., : tile.shape[-1] // 2] = tile.amin(tuple(range(2, tile.ndim)), keepdim=True)
    return tile


def apply_calibration(model: LoadedModel, calibration: Calibration | None) -> None:
    """Give the members of a model on the CPU their fixed statistics."""
    for number, member in enumerate(model.members):
        if isinstance(member, FixedNorms):
            assert calibration
            member.fix(calibration.members[number])
