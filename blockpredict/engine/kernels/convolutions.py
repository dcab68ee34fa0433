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

# A CPU times a corner of the input with about this much arithmetic, but at least so many voxels,
# and at most so many of the channels.
_SAMPLE_FLOPS, _LEAST_SAMPLE, _SAMPLE_CHANNELS = 1e9, 2048, 192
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
    cuts_corner = weight.device.type == "cpu" and layer.output_padding is None
    flops = 2 * weight.numel()  # for each voxel

    def trial(x: Tensor, voxels: int) -> Trial:
        if not cuts_corner:
            return algorithms_of(layer, precision), x
        timed = _narrowed(layer)
        x = _corner(layer, x, voxels)[:, : timed.weight.shape[1] * layer.groups]
        return algorithms_of(timed, precision), x.contiguous(memory_format=layer.layout)

    def convolve(x: Tensor) -> Tensor:
        shape = layer.output_shape(x) if layer.output_padding is None else x.shape[2:]
        voxels = timed = len(x) * math.prod(shape)
        if cuts_corner:
            timed = min(voxels, max(_LEAST_SAMPLE, int(_SAMPLE_FLOPS / flops)))
        return algorithms.for_call(voxels * flops, timed, lambda: trial(x, timed))(x)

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


def _narrowed(layer: Convolution) -> Convolution:
    """Return a layer's first channels, which are quicker to time and run at the same rate."""
    if layer.groups > 1:
        return layer
    bias = None if layer.bias is None else layer.bias[:_SAMPLE_CHANNELS]
    return replace(layer, weight=layer.weight[:_SAMPLE_CHANNELS, :_SAMPLE_CHANNELS], bias=bias)


def _corner(layer: Convolution, x: Tensor, voxels: int) -> Tensor:
    """Return a part of `x` that has at most about twice so many output voxels."""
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
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals this one and then a BatchNorm."""
    bias, gamma, beta = (None if t is None else t.float() for t in (bias, gamma, beta))
    folded = torch.nn.utils.fuse_conv_bn_weights(
        weight.float(), bias, mean.float(), var.float(), eps, gamma, beta
    )
    return folded[0].detach().to(weight.dtype), folded[1].detach().to(weight.dtype)
