"""Converting the model's float32 values to the output's dtype."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from blockpredict.engine.inference import Encoding
from blockpredict.errors import BlockpredictError
from blockpredict.geometry.blocks import ceil_div
from blockpredict.geometry.volume_info import Normalization

# For each of torch's threads. A strip stays in a CPU's cache through all steps of its encoding.
_STRIP_VALUES = 1 << 19
# Adding this to a float32 rounds it to a whole number, which its lowest bits then hold.
_ROUNDING_OFFSET = 2.0**23


class NotFiniteError(BlockpredictError):
    """Raised when the model's result is NaN or infinite, or would be so in the output's dtype."""


def encode(values: Tensor, inside: Tensor | None, output: Encoding, target: Tensor) -> int:
    """Encode `values` into `target`, with 0 where `inside` is false. Return how many clipped."""
    clipped = 0
    for strip in _strips(values):
        part = values[:, *strip]
        if inside is not None:
            part = part.masked_fill(~inside[strip], output.range[0] if output.range else 0)
        if output.range and not output.argmax:
            clipped += _quantise(part, output.range, np.iinfo(output.dtype).max, target[:, *strip])
        else:
            _convert(part, output, target[:, *strip])
    return clipped


def denormalized(values: Tensor, output: Encoding, normalization: Normalization) -> Tensor:
    """Undo an input's normalisation. Each of the model's channels takes that of the same number."""
    pairs = list(zip(normalization.scale, normalization.shift, strict=True))
    kept = [pairs[channel if len(pairs) > 1 else 0] for channel in output.head.channels]
    scale, shift = values.new_tensor(kept).T.reshape(2, -1, 1, 1, 1)
    return values.sub(shift).div_(scale)


def _strips(values: Tensor) -> Iterator[tuple[slice, slice]]:
    """Cut a (channel, z, y, x) tensor along z and y. A GPU takes all of it at once."""
    channels, depth, height, width = values.shape
    most = _STRIP_VALUES * torch.get_num_threads() if values.is_cpu else values.numel()
    rows = max(1, most // (channels * width))
    sections = max(1, rows // height)
    rows = ceil_div(height, ceil_div(height, rows))
    for z, y in itertools.product(range(0, depth, sections), range(0, height, rows)):
        yield slice(z, z + sections), slice(y, y + rows)


def _convert(values: Tensor, output: Encoding, target: Tensor) -> None:
    """Store the values as floats, or the channel with the highest value."""
    lowest, highest = _finite_extremes(values)
    if output.argmax:
        target.copy_(values.max(0, keepdim=True).indices)  # 0 where all channels were masked
    elif max(-lowest, highest) > torch.finfo(target.dtype).max:
        raise NotFiniteError(
            f"the model gave {max(lowest, highest, key=abs):g}, which is infinity as "
            f"{output.dtype}. Store float32"
        )
    else:
        target.copy_(values)


def _quantise(values: Tensor, ends: tuple[float, float], top: int, target: Tensor) -> int:
    """Store the values as levels from 0 to `top`. Return how many clipped."""
    zero, full = ends
    levels = (values - zero).mul_(top / (full - zero)) if zero else values * (top / full)
    # A new tensor has no gaps, whatever the order of its axes.
    in_memory_order = levels.as_strided((levels.numel(),), (1,))
    lowest, highest = torch.stack(in_memory_order.aminmax()).tolist()
    clipped = 0
    if not (lowest >= 0 and highest <= top):  # also for NaN
        if not math.isfinite(lowest + highest):
            _finite_extremes(values)  # a finite value may have overflowed, and then only clips
        in_memory_order.round_()
        clipped = int(torch.count_nonzero((in_memory_order < 0) | (in_memory_order > top)))
        in_memory_order.clamp_(0, top)
    if not levels.is_cpu:
        target.copy_(levels.round_().to(torch.int16 if top < 2**15 else torch.int32))
        return clipped
    # A CPU has no vector instructions that convert floats to unsigned integers.
    whole = levels.add_(_ROUNDING_OFFSET).view(torch.int32)
    # From channels-last, it is faster to narrow first and to reorder the fewer bytes.
    target.copy_(whole if whole.is_contiguous() else whole.to(target.dtype))
    return clipped


def _finite_extremes(values: Tensor) -> tuple[float, float]:
    # Far faster than `aminmax` on a view with gaps. Both propagate NaN.
    lowest, highest = torch.stack([values.amin(), values.amax()]).tolist()
    if not math.isfinite(lowest + highest):
        raise NotFiniteError(
            "the model gave NaN or infinity. Check the input there, and input.normalize; in "
            "float16, try `precision: bfloat16`"
        )
    return lowest, highest
