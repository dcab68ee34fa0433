"""Convolutions with fixed weights, each by the algorithm that is fastest on its device."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockpredict.config import Precision
from blockpredict.engine.kernels.direct import Convolution, Convolve, direct
from blockpredict.engine.kernels.onednn import onednn_computes
from blockpredict.engine.kernels.timing import Builders, TimedAlgorithms, Trial
from blockpredict.engine.kernels.transposed import by_phase, direct_transposed
from blockpredict.engine.kernels.winograd import Winograd

# A CPU times a sample with about this much arithmetic, within these numbers of voxels, and with at
# most so many of the channels.
_SAMPLE_FLOPS, _LEAST_SAMPLE, _MOST_SAMPLE, _SAMPLE_CHANNELS = 3e9, 2**11, 2**18, 192
# Each algorithm holds copies of the weights. So a layer with more has one for calls of any size.
LARGE_WEIGHT, _SIDES_FOR_LARGE = 2**22, {2: [48, 48], 3: [8, 16, 16]}
_NARROW_UP_TO, _ALONG_Y_FROM, _ALONG_X_FROM = 20, 12, 24  # channels
_TENSOR_CORE_CHANNELS = 8
# Beside a larger value, such as a marker for no data, Winograd's rounding would drown its patch.
_WINOGRAD_UP_TO = 1e3


def make_convolution(layer: Convolution, precision: Precision) -> Convolve:
    """Return a function that convolves a batch in 2D or 3D, by the algorithm that is fastest.

    Its input has the weight's dtype and device, and any strides. Its result is a new tensor.
    """
    weight = layer.weight
    work = (weight.shape, weight.dtype, layer.settings, precision)
    algorithms = TimedAlgorithms(algorithms_of(layer, precision), work, weight.device)
    flops = 2 * weight.numel()  # for each voxel

    def convolve(x: Tensor) -> Tensor:
        if weight.device.type != "cpu":
            voxels = x[:, 0].numel()
            chosen = algorithms.for_call(voxels * flops, voxels, lambda: (algorithms.builders, x))
            return chosen(x)
        shape = [len(x), *(layer.output_shape(x) if layer.output_padding is None else x.shape[2:])]
        timed = min(math.prod(shape), _MOST_SAMPLE, max(_LEAST_SAMPLE, int(_SAMPLE_FLOPS / flops)))
        if weight.numel() > LARGE_WEIGHT:
            shape, timed = [1, *_SIDES_FOR_LARGE[x.ndim - 2]], _LEAST_SAMPLE
        trial = functools.partial(_trial, layer, precision, shape, timed)
        return algorithms.for_call(math.prod(shape) * flops, timed, trial)(x)

    return convolve


def algorithms_of(layer: Convolution, precision: Precision) -> Builders:
    """Return, by name, what builds each algorithm that may compute a layer."""
    weight, on_cpu = layer.weight, layer.weight.device.type == "cpu"
    build = functools.partial(direct if layer.output_padding is None else direct_transposed, layer)
    algorithms: dict[str, Callable[[], Convolve]] = {"direct": build}
    if precision == "int8":  # quantising would magnify the rounding of a choice
        return algorithms
    if layer.output_padding is not None:
        if on_cpu and {*layer.dilation, layer.groups} == {1}:
            plain = functools.partial(make_convolution, precision=precision)
            algorithms["by phase"] = lambda: _guarded(by_phase(layer, plain), _is_finite, build)
    elif weight.device.type == "cuda":
        algorithms["channels first"] = lambda: direct(layer, channels_last=False)
        if layer.groups == 1 and any(n % _TENSOR_CORE_CHANNELS for n in weight.shape[:2]):
            algorithms["padded channels"] = lambda: _with_padded_channels(layer)
    elif on_cpu and {*layer.stride, *layer.dilation, layer.groups} == {1} and _is_single(weight):
        if len(weight) <= _NARROW_UP_TO and weight.shape[-1] > 1 and weight.dtype == torch.float32:
            algorithms["side by side"] = lambda: _guarded(
                _side_by_side(layer, 2), _is_finite, build
            )
        channels = min(weight.shape[:2]) if precision != "float32" else 0
        if weight.shape[-2] == 3 and channels >= _ALONG_Y_FROM:
            algorithms["winograd y"] = lambda: _guarded(Winograd(layer, False), _is_moderate, build)
        if weight.shape[-2:] == (3, 3) and channels >= _ALONG_X_FROM:
            algorithms["winograd yx"] = lambda: _guarded(Winograd(layer, True), _is_moderate, build)
    return algorithms


def _is_single(weight: Tensor) -> bool:
    """Whether oneDNN's float32 is there, and has all of a weight's digits."""
    return weight.dtype != torch.float64 and onednn_computes(torch.float32)


def _guarded(
    algorithm: Convolve, is_safe: Callable[[Tensor], bool], build_direct: Callable[[], Convolve]
) -> Convolve:
    """Return an algorithm that leaves unsafe input to the direct one.

    An algorithm that multiplies voxels outside the kernel's window, if only by 0, would spread NaN.
    """
    plain = functools.cache(build_direct)
    return lambda x: algorithm(x) if is_safe(x) else plain()(x)


def _is_finite(x: Tensor) -> bool:
    return math.isfinite(x.sum())


def _is_moderate(x: Tensor) -> bool:
    return bool(x.amax() <= _WINOGRAD_UP_TO and x.amin() >= -_WINOGRAD_UP_TO)


def _trial(layer: Convolution, precision: Precision, shape: list[int], voxels: int) -> Trial:
    """Return a small stand-in for a call, on harmless input.

    `shape` is (batch, [z,] y, x) of the output, or of the input if the layer is transposed. The
    stand-in has a layer's first channels, and at most about twice so many voxels.
    """
    shape = list(shape)
    while math.prod(shape) > 2 * voxels and max(shape[0], max(shape) - 4) > 1:
        if shape[0] > 1:
            shape[0] //= 2
        else:  # in whole patches, as most of a large input is
            shape[shape.index(max(shape))] = 4 * math.ceil(max(shape) / 8)
    bias = None if layer.bias is None else layer.bias[:_SAMPLE_CHANNELS]
    weight = layer.weight[:_SAMPLE_CHANNELS, :_SAMPLE_CHANNELS]
    axes = zip(shape[1:], weight.shape[2:], layer.padding, strict=True)
    sides = [max(1, n + side - 1 - 2 * padding) for n, side, padding in axes]
    sizes = (*sides, weight.shape[1]) if layer.output_padding is None else (*shape[1:], len(weight))
    x = weight.new_ones(shape[0], *sizes).movedim(-1, 1)
    return algorithms_of(replace(layer, weight=weight, bias=bias), precision), x


def _side_by_side(layer: Convolution, count: int) -> Convolve:
    """Compute `count` neighbours along x as the channels of one, to fill a CPU's vectors."""
    weight = torch.cat([pad(layer.weight, (n, count - 1 - n)) for n in range(count)])
    bias = None if layer.bias is None else layer.bias.repeat(count)
    convolve = direct(replace(layer, weight=weight, bias=bias, stride=[*layer.stride[:-1], count]))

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
    convolve = direct(replace(layer, weight=weight, bias=bias))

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
    is_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals this one and then a BatchNorm."""
    bias, gamma, beta = (None if t is None else t.float() for t in (bias, gamma, beta))
    folded = torch.nn.utils.fuse_conv_bn_weights(
        weight.float(), bias, mean.float(), var.float(), eps, gamma, beta, is_transposed
    )
    return folded[0].detach().to(weight.dtype), folded[1].detach().to(weight.dtype)
