"""A convolution's arguments, and the direct algorithm: the device's own kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu_

from blockpredict.engine.kernels.machine_code import is_x86
from blockpredict.engine.kernels.onednn import (
    fast_convolutions,
    in_float64,
    is_miscomputed,
    onednn_computes,
)

Convolve = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Convolution:
    """The arguments of a convolution, apart from its input."""

    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    output_padding: list[int] | None = None  # set if it is transposed
    slope: float = 1  # of a ReLU that follows it, below 0

    @property
    def settings(self) -> tuple[object, ...]:
        return self.stride, self.padding, self.dilation, self.groups, self.output_padding

    def to(self, dtype: torch.dtype) -> "Convolution":
        bias = None if self.bias is None else self.bias.detach().to(dtype)
        return replace(self, weight=self.weight.detach().to(dtype), bias=bias)

    def output_shape(self, x: Tensor) -> list[int]:
        """Return the spatial shape of the result, if the layer is not transposed."""
        axes = zip(
            x.shape[2:],
            self.weight.shape[2:],
            self.stride,
            self.padding,
            self.dilation,
            strict=True,
        )
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]

    @property
    def layout(self) -> torch.memory_format:
        """Channels-last."""
        return torch.channels_last_3d if self.weight.ndim == 5 else torch.channels_last


def rectified(result: Tensor, slope: float) -> Tensor:
    """Apply a ReLU with this slope below 0, in place."""
    return result if slope == 1 else leaky_relu_(result, slope) if slope else result.relu_()


def direct(layer: Convolution, channels_last: bool = True) -> Convolve:
    """Return the device's own convolution, with the weights laid out for it."""
    if layer.weight.device.type == "cpu" and is_x86() and onednn_computes(layer.weight.dtype):
        return _packed(layer)
    convolve = torch.conv3d if layer.weight.ndim == 5 else torch.conv2d
    layout = layer.layout if channels_last else torch.contiguous_format
    weight = layer.weight.contiguous(memory_format=layout)
    settings = (layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)
    slope = layer.slope

    def run(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=layout)
        with fast_convolutions(weight.device):
            return rectified(convolve(x, weight, *settings), slope)

    return run


def _packed(layer: Convolution) -> Convolve:
    """Return oneDNN's convolution, with the weights kept in the layout that its kernel reads."""
    onednn, weight, bias, layout = torch.ops.mkldnn, layer.weight, layer.bias, layer.layout
    settings = (layer.padding, layer.stride, layer.dilation, layer.groups)
    slope = layer.slope
    narrow = layer if weight.shape[1] == 1 else None  # others need not keep their plain weights

    def run(x: Tensor) -> Tensor:
        nonlocal weight
        if narrow and is_miscomputed(
            x, narrow.weight, narrow.stride, narrow.padding, narrow.dilation
        ):
            return rectified(in_float64(x, narrow.weight, bias, *narrow.settings[:4]), slope)
        if not weight.is_mkldnn:
            weight = onednn._reorder_convolution_weight(weight, *settings, x.shape)
        x = x.contiguous(memory_format=layout)
        # oneDNN could apply a ReLU too, but its own turns NaN into 0.
        result: Tensor = onednn._convolution_pointwise.default(
            x, weight, bias, *settings, "none", [], ""
        )
        return rectified(result, slope)

    return run
