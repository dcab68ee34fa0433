"""Transposed convolutions with fixed weights, each by the faster algorithm on its device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockpredict.config import Precision
from blockpredict.engine.kernels.convolutions import (
    Convolution,
    guarded,
    is_finite,
    make_convolution,
)
from blockpredict.engine.kernels.timing import Convolve, TimedAlgorithms
from blockpredict.geometry.blocks import ceil_div


def make_transposed(
    layer: Convolution, output_padding: Sequence[int], precision: Precision
) -> Convolve:
    """Return a function like `torch.conv_transpose3d`, in 2D or 3D, for a layer with no padding."""
    weight, builders = layer.weight, {"direct": lambda: _direct(layer, output_padding)}
    if weight.device.type == "cpu" and {*layer.dilation, layer.groups} == {1}:
        builders["by phase"] = lambda: guarded(
            by_phase(layer, output_padding, precision), is_finite, builders["direct"]
        )
    algorithms = TimedAlgorithms(builders, ("transposed", weight.shape, layer.stride, precision))

    def convolve(x: Tensor) -> Tensor:
        voxels = x[:, 0].numel()
        return algorithms.for_call(2 * weight.numel() * voxels, voxels, lambda: x)(x)

    return convolve


def _direct(layer: Convolution, output_padding: Sequence[int]) -> Convolve:
    is_3d = layer.weight.ndim == 5
    spread = torch.conv_transpose3d if is_3d else torch.conv_transpose2d
    layout = torch.channels_last_3d if is_3d else torch.channels_last
    weight = layer.weight.contiguous(memory_format=layout)
    settings = layer.stride, layer.padding, output_padding, layer.groups, layer.dilation
    return lambda x: spread(x.contiguous(memory_format=layout), weight, layer.bias, *settings)


def by_phase(layer: Convolution, output_padding: Sequence[int], precision: Precision) -> Convolve:
    """Compute the outputs within one stride as the channels of a plain convolution.

    oneDNN's transposed kernels are several times slower, above all with few output channels.
    """
    (inputs, outputs, *sides), stride = layer.weight.shape, layer.stride
    ndim, extents = len(sides), [k + more for k, more in zip(sides, output_padding, strict=True)]
    taps = list(map(ceil_div, extents, stride))
    missing = [t * s - k for t, s, k in zip(taps, stride, sides, strict=True)]
    weight = pad(layer.weight, [n for count in reversed(missing) for n in (0, count)])
    weight = weight.reshape(inputs, outputs, *_interleaved(taps, stride))
    tap_axes, phase_axes = list(range(2, weight.ndim, 2)), list(range(3, weight.ndim, 2))
    weight = weight.flip(tap_axes).permute(*phase_axes, 1, 0, *tap_axes).reshape(-1, inputs, *taps)
    bias = None if layer.bias is None else layer.bias.repeat(math.prod(stride))
    convolve = make_convolution(weight, bias, [1], [t - 1 for t in taps], [1], 1, precision)
    order = [0, *_interleaved(range(1, ndim + 1), range(ndim + 1, 2 * ndim + 1)), 2 * ndim + 1]

    def spread(x: Tensor) -> Tensor:
        cells = convolve(x).movedim(1, -1)
        lengths = [n * s for n, s in zip(cells.shape[1:-1], stride, strict=True)]
        cells = cells.unflatten(-1, (*stride, outputs)).permute(order)
        wanted = zip(x.shape[2:], stride, extents, strict=True)
        crop = [slice((n - 1) * s + extent) for n, s, extent in wanted]
        voxels: Tensor = cells.reshape(len(x), *lengths, outputs)
        return voxels[:, *crop].movedim(-1, 1)

    return spread


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [n for pair in zip(first, second, strict=True) for n in pair]
