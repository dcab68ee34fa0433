"""Convolutions in 8-bit integers on a CPU, with float32 going in and coming out.

Weights have a scale for each output channel, and the input has one for its calibrated range.
Nothing is clipped: a value beyond that range, or NaN, is taken out and convolved in float32.
Sums of integers are exact, so a result does not depend on the tile or on the number of threads.
"""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor

from blockpredict.engine.kernels.direct import Convolution, Convolve, direct
from blockpredict.engine.kernels.onednn import is_x86, onednn_computes

Range = tuple[float, float]

_TOP = 255
# Adding this to a float32 rounds it to an integer, which is then in its lowest bits.
_ROUNDER = 1.5 * 2**23
_CHUNK, _RUN = 2**17, 512  # values that a thread quantises at once, and that are searched as one
# With more outliers than this share of the values, a float32 convolution of them all is faster.
_MANY_OUTLIERS = 1 / 256
_MOST_PRODUCTS = 2**22  # of outliers and weights, at once


class Int8Convolution:
    """A convolution of one group, whose input is mostly within `usual`."""

    def __init__(self, layer: Convolution, usual: Range) -> None:
        low, high = min(usual[0], 0), max(usual[1], 0)
        self._layer, self._scale = layer, (high - low) / _TOP
        self._zero = round(-low / self._scale)
        largest = layer.weight.flatten(1).abs().amax(1)
        scales = torch.where(largest > 0, largest / 127, 1)
        weight = (layer.weight / scales.view(-1, *[1] * (layer.weight.ndim - 1))).round_()
        build = _in_onednn if has_int8_arithmetic() else _in_float32
        self._convolve = build(replace(layer, weight=weight), scales, self._scale, self._zero)

    def __call__(self, x: Tensor) -> Tensor:
        voxels = x.movedim(1, -1).contiguous()
        values = voxels.view(-1)
        codes, outliers = self._quantized(values)
        result = self._convolve(codes.view(voxels.shape).movedim(-1, 1))
        result = result.movedim(1, -1).contiguous()
        if len(outliers) > _MANY_OUTLIERS * len(values):
            rest = torch.zeros_like(values).index_copy_(0, outliers, values[outliers])
            convolve = direct(replace(self._layer, bias=None))
            result += convolve(rest.view(voxels.shape).movedim(-1, 1)).movedim(1, -1)
        elif len(outliers):
            for some in outliers.split(max(1, _MOST_PRODUCTS // self._layer.weight[:, 0].numel())):
                self._add_outliers(result, voxels, some)
        return result.movedim(-1, 1)

    def _quantized(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values as uint8, with 0 in place of the outliers, and where those are."""
        count, chunk = len(values), _CHUNK * torch.get_num_threads()
        runs = math.ceil(count / _RUN)
        offset = torch.tensor(_ROUNDER + self._zero, dtype=torch.float32)
        codes = torch.empty(count, dtype=torch.uint8)
        buffer, found = values.new_empty(min(chunk // _RUN, runs), _RUN), []
        for start in range(0, count, chunk):
            part = values[start : start + chunk]
            if len(part) < buffer.numel():
                buffer = buffer[: math.ceil(len(part) / _RUN)]
                buffer[-1] = offset
            rounded = buffer.view(-1)[: len(part)]
            torch.add(offset, part, alpha=1 / self._scale, out=rounded)
            codes[start : start + chunk] = rounded.view(torch.int32)
            found.append((buffer.amin(1), buffer.amax(1)))
        lowest, highest = (torch.cat(each) for each in zip(*found, strict=True))
        suspects = (~(_is_code(lowest) & _is_code(highest))).nonzero()
        outliers = []
        for some in suspects.split(_CHUNK // _RUN):
            places = (some * _RUN + torch.arange(_RUN)).view(-1)
            places = (
                places[: len(places) - max(0, int(places[-1]) + 1 - count)] if len(some) else places
            )
            rounded = torch.add(offset, values[places], alpha=1 / self._scale)
            outliers.append(places[~_is_code(rounded)])
        return codes.index_fill_(0, every := torch.cat(outliers), self._zero), every

    def _add_outliers(self, result: Tensor, voxels: Tensor, places: Tensor) -> None:
        """Add some values, times their weights, to the voxels that they reach (channels last)."""
        layer, rest, coordinates = self._layer, places, []
        for size in reversed(voxels.shape):
            coordinates.insert(0, rest % size)
            rest = rest // size
        rows, *axes, channel = coordinates
        rows, reaches = rows[:, None], torch.ones(len(places), 1, dtype=torch.bool)
        settings = (layer.weight.shape[2:], layer.stride, layer.padding, layer.dilation)
        for at, size, (side, stride, padding, dilation) in zip(
            axes, result.shape[1:-1], zip(*settings, strict=True), strict=True
        ):
            start = at[:, None, None] + padding - dilation * torch.arange(side)
            is_output = (start % stride == 0) & (start >= 0) & (start < size * stride)
            rows = (rows[..., None] * size + start // stride).flatten(1)
            reaches = (reaches[..., None] & is_output).flatten(1)
        weights = layer.weight.movedim(0, -1)[channel].flatten(1, -2)
        products = (weights * voxels.view(-1)[places, None, None])[reaches]
        result.view(-1, result.shape[-1]).index_add_(0, rows[reaches], products)


def _is_code(rounded: Tensor) -> Tensor:
    return (rounded >= _ROUNDER) & (rounded <= _ROUNDER + _TOP)


def _in_onednn(layer: Convolution, scales: Tensor, scale: float, zero: int) -> Convolve:
    """Return the convolution of uint8 codes, for a layer whose weights are whole numbers."""
    onednn = torch.ops.onednn
    settings = (layer.stride, layer.padding, layer.dilation, 1)
    weight, is_packed = layer.weight.to(torch.int8).contiguous(), False
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    name = (
        "qconv_pointwise"
        if hasattr(onednn, "qconv_pointwise")
        else f"qconv{weight.ndim - 2}d_pointwise"
    )
    operator = getattr(onednn, name).default

    def convolve(codes: Tensor) -> Tensor:
        nonlocal weight, is_packed
        if not is_packed:
            weight = onednn.qconv_prepack(weight, scales, scale, zero, *settings, codes.shape)
            is_packed = True
        output = (1.0, 0, torch.float32, "none", [], "")
        result: Tensor = operator(
            codes, scale, zero, weight, scales, zeros, bias, *settings, *output
        )
        return result

    bias = layer.bias
    return convolve


def _in_float32(layer: Convolution, scales: Tensor, scale: float, zero: int) -> Convolve:
    """Return the same as `_in_onednn`, for any CPU, and no faster than float32."""
    summed = direct(replace(layer, bias=None))

    def convolve(codes: Tensor) -> Tensor:
        result = summed(codes.float().sub_(zero)).movedim(1, -1).mul_(scales * scale)
        return (result if layer.bias is None else result.add_(layer.bias)).movedim(-1, 1)

    return convolve


@functools.cache
def has_int8_arithmetic() -> bool:
    """Whether oneDNN sums 8-bit products exactly here. Without VNNI it saturates at 16 bits."""
    if not (is_x86() and onednn_computes(torch.float32)):
        return False
    layer = Convolution(torch.full((16, 16, 3, 3, 3), 127.0), None, [1] * 3, [0] * 3, [1] * 3, 1)
    codes = torch.full((1, 16, 4, 4, 8), _TOP, dtype=torch.uint8)
    try:
        sums = _in_onednn(layer, torch.ones(16), 1, 0)(codes.contiguous(memory_format=layer.layout))
    except (AttributeError, RuntimeError):  # these operators are not public
        return False
    return bool((sums == _TOP * 127 * layer.weight[0].numel()).all())
