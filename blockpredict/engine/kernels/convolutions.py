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
from blockpredict.engine.kernels.machine_code import is_x86
from blockpredict.engine.kernels.onednn import has_matrix_units, onednn_computes
from blockpredict.engine.kernels.timing import TimedAlgorithms
from blockpredict.engine.kernels.transposed import by_phase, direct_transposed, phase_after_phase
from blockpredict.engine.kernels.winograd import Winograd

# Returns None for an input that it would get wrong.
Attempt = Callable[[Tensor], Tensor | None]

_LEAST_FLOPS = 2e7  # a call with fewer does not repay preparing another algorithm
# Winograd's convolution gains from so many weights for each output channel. Against a CPU's own
# arithmetic in 16 bits it needs more, but not a huge layer, whose copy would fill the memory.
_LEAST_WEIGHTS, _LEAST_WEIGHTS_IN_16_BITS, _LARGEST_IN_16_BITS = 4 * 27, 12 * 27, 2**23
_LEAST_CHANNELS_FOR_A_PHASE = 16  # fewer outputs would not fill a vector
_TENSOR_CORE_CHANNELS = 8


def make_convolution(layer: Convolution, precision: Precision) -> Convolve:
    """Return a function that convolves a batch in 2D or 3D, by the algorithm that is fastest.

    Its input has the weight's dtype and device, and any strides. Its result is a new tensor.
    A CPU's algorithm follows from the shapes alone, so that a call always has the same bits.
    """
    weight, is_plain = layer.weight, layer.output_padding is None
    build = functools.partial(direct if is_plain else direct_transposed, layer)
    if weight.device.type == "cuda" and is_plain:
        return TimedAlgorithms(algorithms_on_a_gpu(layer), layer, precision)
    if not (faster := _faster_on_a_cpu(layer, precision)):
        return build()
    plain, attempt = functools.cache(build), functools.cache(lambda: faster(layer))

    def convolve(x: Tensor) -> Tensor:
        is_large = 2 * weight.numel() * x.numel() >= _LEAST_FLOPS * x.shape[1]
        return result if is_large and (result := attempt()(x)) is not None else plain()(x)

    return convolve


def algorithms_on_a_gpu(layer: Convolution) -> dict[str, Callable[[], Convolve]]:
    """Return, by name, what builds each algorithm that may compute a layer."""
    builders = {
        "direct": lambda: direct(layer),
        "channels first": lambda: direct(layer, channels_last=False),
    }
    if layer.groups == 1 and any(n % _TENSOR_CORE_CHANNELS for n in layer.weight.shape[:2]):
        builders["padded channels"] = lambda: _with_padded_channels(layer)
    return builders


def _faster_on_a_cpu(
    layer: Convolution, precision: Precision
) -> Callable[[Convolution], Attempt] | None:
    """Return what builds an algorithm that beats the direct one, if there is one."""
    weight = layer.weight
    # In int8, quantising would magnify a rounding that depends on the tile.
    if weight.device.type != "cpu" or precision == "int8" or {*layer.dilation, layer.groups} != {1}:
        return None
    if layer.output_padding is not None:
        return functools.partial(_from_plain_ones, precision=precision)
    gains = weight[0].numel() >= _LEAST_WEIGHTS
    if weight.dtype == torch.bfloat16 and onednn_computes(weight.dtype):
        gains = weight[0].numel() >= _LEAST_WEIGHTS_IN_16_BITS and not has_matrix_units()
        gains = gains and weight.numel() <= _LARGEST_IN_16_BITS
    fits = {*layer.stride} == {1} and weight.shape[-2:] == (3, 3) and weight.dtype != torch.float64
    return Winograd if gains and fits and precision != "float32" and is_x86() else None


def _from_plain_ones(layer: Convolution, precision: Precision) -> Attempt:
    """Return a transposed convolution that is made of plain ones."""
    plain = functools.partial(make_convolution, precision=precision)
    axes = list(zip(layer.weight.shape[2:], layer.stride, strict=True))
    is_uneven = any(side % stride for side, stride in axes) or any(layer.output_padding or ())
    has_taps = all(side >= stride for side, stride in axes)
    if is_uneven and has_taps and layer.weight.shape[1] >= _LEAST_CHANNELS_FOR_A_PHASE:
        return phase_after_phase(layer, plain)
    spread = by_phase(layer, plain)  # which evens the phases with weights of 0, and spreads NaN
    return lambda x: None if is_uneven and not math.isfinite(x.sum()) else spread(x)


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
