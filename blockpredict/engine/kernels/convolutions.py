"""Convolutions with fixed weights, each by the algorithm that is fastest on its device."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockpredict.config import Precision
from blockpredict.engine.kernels.onednn import fast_convolutions
from blockpredict.engine.kernels.timing import Convolve, TimedAlgorithms
from blockpredict.engine.kernels.winograd import Winograd, plane_axes

# A CPU times a corner of the input with about this much arithmetic, but at least so many voxels.
_SAMPLE_FLOPS, _LEAST_SAMPLE = 1e9, 256
_WINOGRAD_FROM, _NARROW_UP_TO = 32, 20  # channels
_TENSOR_CORE_CHANNELS = 8
# Beside a larger value, such as a marker for no data, Winograd's rounding would drown its patch.
_WINOGRAD_UP_TO = 1e3


def make_convolution(
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    precision: Precision,
) -> Convolve:
    """Return a function that convolves a batch in 2D or 3D, like `torch.conv3d`.

    Its input has the weight's dtype and device, and any strides. Its result is a new tensor.
    """
    ndim = weight.ndim - 2
    stride, padding, dilation = ([*n] * (ndim // len(n)) for n in (stride, padding, dilation))
    bias = None if bias is None else bias.detach()
    layer = Convolution(weight.detach(), bias, stride, padding, dilation, groups)
    return _FastestAlgorithm(layer, precision)


@dataclass(frozen=True)
class Convolution:
    """The arguments of a convolution, apart from its input."""

    weight: Tensor
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    def output_shape(self, x: Tensor) -> list[int]:
        axes = zip(
            x.shape[2:],
            self.weight.shape[2:],
            self.stride,
            self.padding,
            self.dilation,
            strict=True,
        )
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]


def algorithms_of(layer: Convolution, precision: Precision) -> dict[str, Callable[[], Convolve]]:
    """Return, by name, what builds each algorithm that may compute a layer."""
    weight = layer.weight
    algorithms: dict[str, Callable[[], Convolve]] = {"direct": lambda: _direct(layer)}
    if weight.device.type == "cuda":
        algorithms["channels first"] = lambda: _direct(layer, channels_last=False)
        if layer.groups == 1 and any(n % _TENSOR_CORE_CHANNELS for n in weight.shape[:2]):
            algorithms["padded channels"] = lambda: _with_padded_channels(layer)
    plain = {*layer.stride, *layer.dilation, layer.groups} == {1} and weight.dtype == torch.float32
    if weight.device.type == "cpu" and plain and torch.backends.mkldnn.is_available():
        if len(weight) <= _NARROW_UP_TO and weight.shape[-1] > 1:
            algorithms["side by side"] = lambda: guarded(
                _side_by_side(layer, 2), is_finite, lambda: _direct(layer)
            )
        wide = min(weight.shape[:2]) >= _WINOGRAD_FROM
        if wide and precision != "float32" and plane_axes([1, *weight.shape[2:]][-3:]):
            algorithms["winograd"] = lambda: guarded(
                Winograd(weight, layer.bias, layer.padding), _is_moderate, lambda: _direct(layer)
            )
    return algorithms


def guarded(
    algorithm: Convolve, is_safe: Callable[[Tensor], bool], build_direct: Callable[[], Convolve]
) -> Convolve:
    """Return an algorithm that leaves unsafe input to the direct one.

    A algorithm that multiplies voxels outside the kernel's window, if only by 0, would spread NaN.
    """
    direct = functools.cache(build_direct)
    return lambda x: algorithm(x) if is_safe(x) else direct()(x)


def is_finite(x: Tensor) -> bool:
    return math.isfinite(x.sum())


def _is_moderate(x: Tensor) -> bool:
    return bool(x.amax() <= _WINOGRAD_UP_TO and x.amin() >= -_WINOGRAD_UP_TO)


class _FastestAlgorithm:
    """Runs a layer by the algorithm that was fastest on inputs of about that size."""

    def __init__(self, layer: Convolution, precision: Precision) -> None:
        self._layer = layer
        work = (layer.weight.shape, layer.stride, layer.padding, layer.dilation, layer.groups)
        self._algorithms = TimedAlgorithms(algorithms_of(layer, precision), (work, precision))

    def __call__(self, x: Tensor) -> Tensor:
        voxels = timed = len(x) * math.prod(self._layer.output_shape(x))
        flops = 2 * self._layer.weight.numel()  # for each voxel
        if x.device.type == "cpu":
            timed = min(voxels, max(_LEAST_SAMPLE, int(_SAMPLE_FLOPS / flops)))
        return self._algorithms.for_call(voxels * flops, timed, lambda: self._corner(x, timed))(x)

    def _corner(self, x: Tensor, voxels: int) -> Tensor:
        """Return a part of `x` that has at most about twice so many output voxels."""
        layer = self._layer
        while len(x) * math.prod(shape := layer.output_shape(x)) > 2 * voxels:
            if len(x) > 1:
                x = x[: len(x) // 2]
                continue
            axis = shape.index(max(shape))
            kept = 4 * math.ceil(shape[axis] / 8)  # whole patches, as most of a large input is
            if kept >= shape[axis]:
                break
            dropped = (shape[axis] - kept) * layer.stride[axis]
            if dropped >= x.shape[2 + axis]:
                break
            x = x.narrow(2 + axis, 0, x.shape[2 + axis] - dropped)
        return x


def _direct(layer: Convolution, channels_last: bool = True) -> Convolve:
    convolve = torch.conv3d if layer.weight.ndim == 5 else torch.conv2d
    layout = torch.channels_last_3d if layer.weight.ndim == 5 else torch.channels_last
    layout = layout if channels_last else torch.contiguous_format
    weight = layer.weight.contiguous(memory_format=layout)
    settings = (layer.bias, layer.stride, layer.padding, layer.dilation, layer.groups)

    def direct(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=layout)
        with fast_convolutions(weight.device):
            return convolve(x, weight, *settings)

    return direct


def _side_by_side(layer: Convolution, count: int) -> Convolve:
    """Compute `count` neighbours along x as the channels of one, to fill a CPU's vectors."""
    weight = torch.cat([pad(layer.weight, (n, count - 1 - n)) for n in range(count)])
    bias = None if layer.bias is None else layer.bias.repeat(count)
    convolve = _direct(replace(layer, weight=weight, bias=bias, stride=[*layer.stride[:-1], count]))

    def side_by_side(x: Tensor) -> Tensor:
        width = layer.output_shape(x)[-1]
        if width % count:
            x = pad(x.movedim(1, -1), (0, 0, 0, -width % count)).movedim(-1, 1)
        result = convolve(x).movedim(1, -1)
        result = result.reshape(*result.shape[:-2], -1, len(layer.weight))
        return result[..., :width, :].contiguous().movedim(-1, 1)

    return side_by_side


def _with_padded_channels(layer: Convolution) -> Convolve:
    """Add channels with zero weights, up to the multiples that tensor cores need."""
    outputs, inputs = (-n % _TENSOR_CORE_CHANNELS for n in layer.weight.shape[:2])
    weight = pad(layer.weight, (*[0, 0] * (layer.weight.ndim - 2), 0, inputs, 0, outputs))
    bias = None if layer.bias is None else pad(layer.bias, (0, outputs))
    convolve = _direct(replace(layer, weight=weight, bias=bias))

    def padded(x: Tensor) -> Tensor:
        x = pad(x.movedim(1, -1), (0, inputs)).movedim(-1, 1) if inputs else x
        return convolve(x)[:, : len(layer.weight)].movedim(1, -1).contiguous().movedim(-1, 1)

    return padded


@torch.no_grad()
def fold_batch_norm(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals this one and then a BatchNorm."""
    bias, gamma, beta = (None if t is None else t.float() for t in (bias, gamma, beta))
    folded = torch.nn.utils.fuse_conv_bn_weights(
        weight.float(), bias, mean.float(), var.float(), eps, gamma, beta
    )
    return folded[0].detach().to(weight.dtype), folded[1].detach().to(weight.dtype)
