"""Transposed convolutions with fixed weights."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockpredict.engine.kernels.direct import Convolution, Convolve, rectified
from blockpredict.geometry.blocks import ceil_div


def direct_transposed(layer: Convolution) -> Convolve:
    """Return the device's own transposed convolution."""
    spread = torch.conv_transpose3d if layer.weight.ndim == 5 else torch.conv_transpose2d
    weight, layout = layer.weight.contiguous(memory_format=layer.layout), layer.layout
    settings = layer.stride, layer.padding, layer.output_padding or 0, layer.groups, layer.dilation
    return lambda x: rectified(
        spread(x.contiguous(memory_format=layout), weight, layer.bias, *settings), layer.slope
    )


def by_phase(layer: Convolution, make_plain: Callable[[Convolution], Convolve]) -> Convolve:
    """Compute the outputs within one stride as the channels of a plain convolution.

    oneDNN's transposed kernels are several times slower, above all with few output channels.
    """
    (inputs, outputs, *sides), stride = layer.weight.shape, layer.stride
    ndim = len(sides)
    extents = [k + n for k, n in zip(sides, layer.output_padding or (), strict=True)]
    taps = list(map(ceil_div, extents, stride))
    missing = [t * s - k for t, s, k in zip(taps, stride, sides, strict=True)]
    weight = pad(layer.weight, [n for count in reversed(missing) for n in (0, count)])
    weight = weight.reshape(inputs, outputs, *_interleaved(taps, stride))
    tap_axes, phase_axes = list(range(2, weight.ndim, 2)), list(range(3, weight.ndim, 2))
    weight = weight.flip(tap_axes).permute(*phase_axes, 1, 0, *tap_axes).reshape(-1, inputs, *taps)
    bias = None if layer.bias is None else layer.bias.repeat(math.prod(stride))
    convolve = make_plain(
        Convolution(
            weight, bias, [1] * ndim, [t - 1 for t in taps], [1] * ndim, 1, slope=layer.slope
        )
    )
    order = [0, *_interleaved(range(1, ndim + 1), range(ndim + 1, 2 * ndim + 1)), 2 * ndim + 1]

    def spread(x: Tensor) -> Tensor:
        cells = convolve(x).movedim(1, -1)
        lengths = [n * s for n, s in zip(cells.shape[1:-1], stride, strict=True)]
        cells = cells.unflatten(-1, (*stride, outputs)).permute(order)
        wanted = zip(x.shape[2:], stride, extents, layer.padding, strict=True)
        crop = [slice(p, (n - 1) * s + extent - p) for n, s, extent, p in wanted]
        voxels: Tensor = cells.reshape(len(x), *lengths, outputs)
        return voxels[:, *crop].movedim(-1, 1)

    return spread


def phase_after_phase(
    layer: Convolution, make_plain: Callable[[Convolution], Convolve]
) -> Convolve:
    """Compute each place within a stride by a plain convolution, with only the taps that it has.

    The kernel must be at least as long as the stride.
    """
    ndim, extra, phases = len(layer.stride), layer.output_padding or (), []
    for phase in itertools.product(*map(range, layer.stride)):
        own = list(map(slice, phase, [None] * ndim, layer.stride))
        weight = layer.weight[:, :, *own].flip(list(range(2, ndim + 2))).transpose(0, 1)
        padding, ones = [taps - 1 for taps in weight.shape[2:]], [1] * ndim
        plain = Convolution(weight, layer.bias, ones, padding, ones, 1, slope=layer.slope)
        phases.append((own, make_plain(plain)))

    def spread(x: Tensor) -> Tensor:
        axes = zip(x.shape[2:], layer.stride, layer.weight.shape[2:], strict=True)
        reached = [(n - 1) * stride + side for n, stride, side in axes]
        sides = [n + more for n, more in zip(reached, extra, strict=True)]
        result = x.new_empty(len(x), *sides, layer.weight.shape[1])
        for axis, end in enumerate(reached, 1):
            rest = result.narrow(axis, end, result.shape[axis] - end)
            rest[...] = 0 if layer.bias is None else rectified(layer.bias.clone(), layer.slope)
        for own, convolve in phases:
            result[:, *map(slice, reached)][:, *own] = convolve(x).movedim(1, -1)
        crop = [slice(p, side - p) for p, side in zip(layer.padding, sides, strict=True)]
        return result[:, *crop].movedim(-1, 1)

    return spread


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [n for pair in zip(first, second, strict=True) for n in pair]
