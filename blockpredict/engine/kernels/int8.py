"""Convolutions in 8-bit integers on a CPU, with float32 going in and coming out.

Weights have a scale for each output channel, and the input has one for its calibrated range.
Nothing is clipped: an outlier, which is a value beyond that range or NaN, is taken out, rounded to
the same steps, and convolved apart. All sums are of whole numbers, which are exact in any order. So
a result does not depend on the tile or on the number of threads.
"""

import functools
import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockpredict.engine.kernels.direct import Convolution, Convolve, direct, rectified
from blockpredict.engine.kernels.onednn import is_x86, onednn_computes

Range = tuple[float, float]

_TOP = 255
# Adding this to a float32 rounds it to an integer, which is then in its lowest bits.
_ROUNDER = 1.5 * 2**23
_CHUNK, _RUN = 2**18, 512  # values that a thread quantises at once, and that are searched as one
# With more outliers than this share of the values, a float32 convolution of them all is faster.
_MANY_OUTLIERS = 1 / 256
_MOST_PRODUCTS = 2**24  # of outliers and weights, that are computed at once


class Int8Convolution:
    """A convolution of one group, whose input is mostly within `usual`."""

    def __init__(self, layer: Convolution, usual: Range) -> None:
        low, high = min(usual[0], 0), max(usual[1], 0)
        self._step = (high - low) / _TOP
        self._zero = round(-low / self._step)
        largest = layer.weight.flatten(1).abs().amax(1)
        steps = torch.where(largest > 0, largest / 127, 1)
        weight = (layer.weight / steps.view(-1, *[1] * (layer.weight.ndim - 1))).round_()
        self._layer = replace(layer, weight=weight.to(torch.int8))
        self._scales = steps * self._step  # of each output channel's sums
        build = _in_onednn if has_int8_arithmetic() else _in_float32
        self._convolve = build(self._layer, self._scales, self._zero)

    def __call__(self, x: Tensor) -> Tensor:
        voxels = x.movedim(1, -1).contiguous()
        codes, places = self._quantized(voxels.view(-1))
        result = self._convolve(codes.view(voxels.shape).movedim(-1, 1)).movedim(1, -1).contiguous()
        outliers = voxels.view(-1)[places].mul_(1 / self._step).round_()
        if len(places) > _MANY_OUTLIERS * len(codes):
            rest = voxels.new_zeros(len(codes)).index_copy_(0, places, outliers).view(voxels.shape)
            sums = _sums_in_float32(self._layer)(rest.movedim(-1, 1))
            result += sums.movedim(1, -1).mul_(self._scales)
        elif len(places):
            count = max(1, _MOST_PRODUCTS // self._layer.weight[:, 0].numel())
            parts = zip(outliers.split(count), places.split(count), strict=True)
            found = [self._sparse_sums(*part, voxels.shape, result.shape) for part in parts]
            rows, sums = _summed(*map(torch.cat, zip(*found, strict=True)))
            result.view(-1, len(self._scales)).index_add_(0, rows, sums.mul_(self._scales))
        return rectified(result.movedim(-1, 1), self._layer.slope)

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
            torch.add(offset, part, alpha=1 / self._step, out=rounded)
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
            rounded = torch.add(offset, values[places], alpha=1 / self._step)
            outliers.append(places[~_is_code(rounded)])
        return codes.index_fill_(0, every := torch.cat(outliers), self._zero), every

    def _sparse_sums(
        self, values: Tensor, places: Tensor, shape: torch.Size, output_shape: torch.Size
    ) -> tuple[Tensor, Tensor]:
        """Convolve a few values. Return the voxels that they reach, and the sums there.

        Shapes are (batch, [z,] y, x, channel), and places and voxels count through them.
        """
        layer, rest, coordinates = self._layer, places, list[Tensor]()
        for size in reversed(shape):
            coordinates.insert(0, rest % size)
            rest = rest // size
        rows, *axes, channel = coordinates
        rows, reaches = rows[:, None], torch.ones(len(places), 1, dtype=torch.bool)
        settings = (layer.weight.shape[2:], layer.stride, layer.padding, layer.dilation)
        for at, size, (side, stride, padding, dilation) in zip(
            axes, output_shape[1:-1], zip(*settings, strict=True), strict=True
        ):
            start = at[:, None, None] + padding - dilation * torch.arange(side)
            is_output = (start % stride == 0) & (start >= 0) & (start < size * stride)
            rows = (rows[..., None] * size + start // stride).flatten(1)
            reaches = (reaches[..., None] & is_output).flatten(1)
        weights = layer.weight.movedim(0, -1)[channel].flatten(1, -2)
        products = (weights * values[:, None, None])[reaches]
        return _summed(rows[reaches], products)


def _summed(rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row number once, with the sum of its values."""
    unique, which = rows.unique(return_inverse=True)
    return unique, values.new_zeros(len(unique), values.shape[1]).index_add_(0, which, values)


def _is_code(rounded: Tensor) -> Tensor:
    return (rounded >= _ROUNDER) & (rounded <= _ROUNDER + _TOP)


def _in_onednn(layer: Convolution, scales: Tensor, zero: int) -> Convolve:
    """Return the convolution of uint8 codes, for a layer with int8 weights."""
    onednn = torch.ops.onednn
    # With a zero point, oneDNN's own padding is wrong for some thin inputs.
    padding = [n if zero else 0 for n in reversed(layer.padding) for _ in range(2)]
    settings = (layer.stride, [0 if zero else n for n in layer.padding], layer.dilation, 1)
    weight, is_packed = layer.weight.contiguous(), False
    zeros = torch.zeros(len(weight), dtype=torch.int64)
    name = (
        "qconv_pointwise"
        if hasattr(onednn, "qconv_pointwise")
        else f"qconv{weight.ndim - 2}d_pointwise"
    )
    operator = getattr(onednn, name).default

    def convolve(codes: Tensor) -> Tensor:
        nonlocal weight, is_packed
        if any(padding):
            codes = pad(codes.movedim(1, -1), (0, 0, *padding), value=zero).movedim(-1, 1)
        if not is_packed:
            weight = onednn.qconv_prepack(weight, scales, 1.0, zero, *settings, codes.shape)
            is_packed = True
        output = (1.0, 0, torch.float32, "none", list[float](), "")
        result: Tensor = operator(
            codes, 1.0, zero, weight, scales, zeros, layer.bias, *settings, *output
        )
        return result

    return convolve


def _in_float32(layer: Convolution, scales: Tensor, zero: int) -> Convolve:
    """Return the same as `_in_onednn`, for any CPU, and no faster than float32."""
    summed = _sums_in_float32(layer)

    def convolve(codes: Tensor) -> Tensor:
        result = summed(codes.float().sub_(zero)).movedim(1, -1).mul_(scales)
        return (result if layer.bias is None else result.add_(layer.bias)).movedim(-1, 1)

    return convolve


def _sums_in_float32(layer: Convolution) -> Convolve:
    return direct(replace(layer, weight=layer.weight.float(), bias=None, slope=1))


@functools.cache
def has_int8_arithmetic() -> bool:
    """Whether oneDNN sums 8-bit products exactly here. Without VNNI it saturates at 16 bits."""
    if not (is_x86() and onednn_computes(torch.float32)):
        return False
    weight = torch.full((16, 16, 3, 3, 3), 127, dtype=torch.int8)
    layer = Convolution(weight, None, [1] * 3, [0] * 3, [1] * 3, 1)
    codes = torch.full((1, 16, 4, 4, 8), _TOP, dtype=torch.uint8)
    try:
        sums = _in_onednn(layer, torch.ones(16), 0)(codes.contiguous(memory_format=layer.layout))
    except (AttributeError, RuntimeError):  # these operators are not public
        return False
    return bool((sums == _TOP * 127 * layer.weight[0].numel()).all())
