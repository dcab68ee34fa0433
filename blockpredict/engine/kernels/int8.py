"""Convolutions in 8-bit integers on a CPU, with float32 going in and coming out.

Weights have a scale for each output channel, and the input has one for its calibrated range.
Nothing is clipped: an outlier, which is a value beyond that range or NaN, is taken out, rounded to
the same steps, and convolved apart. The other sums are of whole numbers, and outliers are added in
the order of their places. So a result does not depend on the tile or on the number of threads.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockpredict.engine.kernels.direct import Convolution, Convolve, direct, rectified
from blockpredict.engine.kernels.machine_code import (
    LANES,
    Argument,
    Code,
    Value,
    compiled,
    is_x86,
)
from blockpredict.engine.kernels.onednn import onednn_computes
from blockpredict.geometry.blocks import ceil_div

Range = tuple[float, float]

_TOP = 255
_CHUNK = 2**14  # values that a thread quantises at once
_WORD = 64  # outliers are marked in words of so many bits


def int8_convolution(layer: Convolution, usual: Range) -> Convolve:
    """Return a convolution of one group, whose input is mostly within `usual`."""
    low, high = min(usual[0], 0), max(usual[1], 0)
    step = (high - low) / _TOP
    zero, (weight, scales) = round(-low / step), _whole_weights(layer.weight)
    layer, scales = replace(layer, weight=weight), scales * step  # of each output channel's sums
    if not has_int8_arithmetic():
        return _in_float32(layer, scales, step)
    convolve, missing = _in_onednn(layer, scales, zero), -len(weight) % LANES
    vectors = pad(weight.flatten(1), (0, 0, 0, missing)).unflatten(0, (-1, LANES))
    constants: dict[str, Argument] = {
        "weights": vectors.mT.contiguous(),  # (output vector, input channel, tap, lane)
        "scales": pad(scales, (0, missing)),
        **{"steps_in_one": 1 / step, "zero": float(zero), "slope": float(layer.slope)},
        "taps": [1, *weight.shape[2:]][-3:],
        "stride": [1, *layer.stride][-3:],
        "padding": [0, *layer.padding][-3:],
        "dilation": [1, *layer.dilation][-3:],
    }

    def run(x: Tensor) -> Tensor:
        voxels, count = x.movedim(1, -1).float().contiguous(), x.numel()
        marks = voxels.new_empty(ceil_div(count, _WORD), dtype=torch.int64)
        codes = voxels.new_empty(len(marks) * _WORD, dtype=torch.uint8)
        compiled(_quantize)(**constants, x=voxels, count=count, codes=codes, marks=marks)
        result = convolve(codes[:count].view(voxels.shape).movedim(-1, 1))
        result = result.movedim(1, -1).contiguous()
        shapes = {"shape": [1, *voxels.shape[1:]][-4:], "sides": [1, *result.shape[1:]][-4:]}
        compiled(_finish)(**constants, **shapes, batch=len(x), x=voxels, marks=marks, result=result)
        return result.movedim(-1, 1)

    return run


def _whole_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights in int8, and each output channel's step. No large copy is made."""
    whole, steps = weight.new_empty(weight.shape, dtype=torch.int8), []
    rows = ceil_div(2**18, weight[0].numel())
    for part, target in zip(weight.split(rows), whole.split(rows), strict=True):
        largest = part.abs().amax(list(range(1, part.ndim)), keepdim=True)
        steps.append(torch.where(largest > 0, largest / 127, 1))
        target.copy_((part / steps[-1]).round_())
    return whole, torch.cat(steps).flatten()


def _quantize(code: Code) -> None:
    """Write the values as uint8, with 0 in place of the outliers, and mark where those are."""
    x, codes, marks = code.array("x"), code.array("codes", "i8"), code.array("marks", f"i{LANES}")
    count, steps_in_one, zero = code.integer("count"), code.real("steps_in_one"), code.real("zero")
    for chunk in code.shared_range(count.ceil_div(_CHUNK)):
        for at, mask in code.vectors((count - chunk * _CHUNK).apply("smin", _CHUNK)):
            at += chunk * _CHUNK
            values = (x + at).vector(mask)
            rounded = (values * steps_in_one).apply("roundeven") + zero
            fits = (rounded >= 0) & (rounded <= _TOP)
            (codes + at).store(rounded.where(fits, zero).cast("fptosi", "i32").cast("trunc", "i8"))
            (marks + at // LANES).store(fits.equals(0).bits().cast("trunc", f"i{LANES}"))


def _finish(code: Code) -> None:
    """Add the outliers' products to each line of the result, and apply the ReLU."""
    x, result, scales = map(code.array, ("x", "result", "scales"))
    weights, marks = code.array("weights", "i8"), code.array("marks", "i64")
    *shape, inputs = code.integers("shape", 4)
    *sides, outputs = code.integers("sides", 4)
    taps, stride, padding, dilation = (
        code.integers(name, 3) for name in ("taps", "stride", "padding", "dilation")
    )
    steps_in_one, slope, length = code.real("steps_in_one"), code.real("slope"), shape[2] * inputs
    volume = taps[0] * taps[1] * taps[2]

    def add(value: Value, place: Value, first_tap: Value) -> None:
        """Add the products of the value at a place in a line of the input."""
        for tap in code.range(taps[2]):
            start = place // inputs + padding[2] - tap * dilation[2]
            reaches = start.is_within(sides[2] * stride[2]) & (start % stride[2]).equals(0)
            for channel in code.range(outputs.where(reaches, 0), LANES):
                row = (channel // LANES * inputs + place % inputs) * volume + first_tap + tap
                products = (weights + row * LANES).vector().cast("sitofp", "float") * value
                sums = target + (start // stride[2] * outputs + channel)
                mask = code.first_lanes(outputs - channel)
                sums.store(
                    products.times_plus((scales + channel).vector(), sums.vector(mask)), mask
                )

    for line in code.shared_range(code.integer("batch") * sides[0] * sides[1]):
        plane, target = line // sides[1], result + line * sides[2] * outputs
        for tap in code.range(taps[0] * taps[1]):
            z = plane % sides[0] * stride[0] - padding[0] + tap // taps[1] * dilation[0]
            y = line % sides[1] * stride[1] - padding[1] + tap % taps[1] * dilation[1]
            begin = ((plane // sides[0] * shape[0] + z) * shape[1] + y) * length
            words = (begin + length).ceil_div(_WORD) - begin // _WORD
            for word in code.range(words.where(z.is_within(shape[0]) & y.is_within(shape[1]), 0)):
                word += begin // _WORD
                for bit in code.set_bits((marks + word).number()):
                    at = word * _WORD + bit
                    for _ in code.if_((at - begin).is_within(length)):
                        value = ((x + at).number() * steps_in_one).apply("roundeven")
                        add(value, at - begin, tap * taps[2])
        for at, mask in code.vectors((sides[2] * outputs).where(slope.differs(1), 0)):
            (target + at).store((target + at).vector(mask).rectified(slope), mask)


def _in_onednn(layer: Convolution, scales: Tensor, zero: int) -> Convolve:
    """Return the convolution of uint8 codes, for a layer with int8 weights."""
    onednn = torch.ops.onednn
    # For some thin inputs, oneDNN's own padding is wrong or crashes.
    padding = [n for n in reversed(layer.padding) for _ in range(2)]
    settings = (layer.stride, [0] * len(layer.padding), layer.dilation, 1)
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


def _in_float32(layer: Convolution, scales: Tensor, step: float) -> Convolve:
    """Return the same sums for any CPU, and no faster than float32."""
    summed = direct(replace(layer, weight=layer.weight.float(), bias=None, slope=1))

    def convolve(x: Tensor) -> Tensor:
        result = summed(x.mul(1 / step).round_()).movedim(1, -1).mul_(scales)
        result = result if layer.bias is None else result.add_(layer.bias)
        return rectified(result.movedim(-1, 1), layer.slope)

    return convolve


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
