"""InstanceNorm and GroupNorm on a CPU, in channels-last.

torch's InstanceNorm converts to channels-first, and its channels-last GroupNorm loses digits.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from blockpredict.engine.kernels.machine_code import (
    LANES,
    Code,
    Variable,
    compiled,
    is_x86,
    readable,
)
from blockpredict.geometry.blocks import ceil_div

# Statistics are summed in float32 over a chunk of about so many values, and then in float64.
_CHUNK, _LEAST_ROWS = 2**15, 32
_ROWS_PER_RUN = 32  # summed apart, since a long sum of equal values always rounds the same way
_LEAST_VALUES = 2**16  # in a sample. Fewer are quicker to convert.


def _instance_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> Tensor | None:
    is_plain = use_input_stats and running_mean is None
    return _normalized(input, input.shape[1], weight, bias, eps) if is_plain else None


def _functional_instance_norm(
    input: Tensor, running_mean: Any = None, running_var: Any = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    named = dict(zip(("weight", "bias", "use_input_stats", "momentum", "eps"), args, strict=False))
    return _instance_norm(input, running_mean=running_mean, **named, **kwargs)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> Tensor | None:
    return (
        None if input.shape[1] % num_groups else _normalized(input, num_groups, weight, bias, eps)
    )


_aten = torch.ops.aten
# Each takes the arguments of torch's own, and returns None to leave the call to that.
NORMS: dict[Any, Callable[..., Tensor | None]] = {
    functional.instance_norm: _functional_instance_norm,
    **dict.fromkeys((torch.instance_norm, _aten.instance_norm.default), _instance_norm),
    **dict.fromkeys(
        (functional.group_norm, torch.group_norm, _aten.group_norm.default), _group_norm
    ),
    _aten.native_group_norm.default: lambda *_: None,
}


def call_norm(function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call one of `NORMS`. An input in channels-last gives a result in channels-last."""
    is_last = x.ndim in (4, 5) and x.stride(1) == 1 and not x.is_contiguous()
    if not is_last or x.requires_grad or x.device.type != "cpu":
        return function(x, *args, **kwargs)
    is_large = x[0].numel() >= _LEAST_VALUES and x.dtype != torch.float64 and is_x86()
    if is_large and (result := NORMS[function](x, *args, **kwargs)) is not None:
        return result
    found = function(x.contiguous(), *args, **kwargs)
    return (
        (_channels_last(found[0]), *found[1:])
        if isinstance(found, tuple)
        else _channels_last(found)
    )


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _normalized(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Normalise each sample as rows of whole voxels and whole vectors, in chunks of those."""
    channels, voxels = x.shape[1], readable(x.movedim(1, -1)).contiguous()
    result, count, row = torch.empty_like(voxels), voxels[0].numel(), math.lcm(channels, LANES)
    chunk, is_half = row * max(_LEAST_ROWS, _CHUNK // row), voxels.dtype != torch.float32
    moments = voxels.new_empty(ceil_div(count, chunk), 3, row, dtype=torch.float32)
    for sample, target in zip(voxels, result, strict=True):
        sizes: dict[str, Any] = {"x": sample, "count": count, "row": row, "chunk": chunk}
        compiled(_measure, is_half)(**sizes, moments=moments)
        by_group = moments.double().movedim(1, 0).reshape(3, -1, groups, channels // groups)
        counts, means, squares = by_group.movedim(2, 1).flatten(2)
        mean = (counts * means).sum(1, keepdim=True) / (count // groups)
        variance = (squares + counts * (means - mean).square()).sum(1) / (count // groups)
        terms = torch.stack([mean[:, 0], (variance + eps).rsqrt(), torch.zeros_like(variance)])
        terms = terms.repeat_interleave(channels // groups, 1)
        terms[1] *= 1 if weight is None else weight
        terms[2] = 0 if bias is None else bias
        terms = terms.float().repeat(1, row // channels)
        compiled(_scale, is_half)(**sizes, terms=terms, result=target)
    return result.to(x.dtype).movedim(-1, 1)


def _measure(code: Code, is_half: bool) -> None:
    """Write the count, mean and sum of squared deviations of each column of each chunk."""
    x, moments = code.array("x", "i16" if is_half else "float"), code.array("moments")
    count, row, chunk = map(code.integer, ("count", "row", "chunk"))
    zero, run = code.constant(0, "float", LANES), row * _ROWS_PER_RUN
    for number in code.shared_range(count.ceil_div(chunk)):
        for column in code.range(row, LANES):
            start, mean = number * chunk + column, zero
            left = (count - start).apply("smin", chunk - column)
            for _ in range(2):  # the second time around the first mean, which keeps the digits
                counts, sums, squares = (Variable(zero) for _ in range(3))
                for first in code.range(left, run):
                    run_sums, run_squares = Variable(zero), Variable(zero)
                    for at, mask in code.vectors((left - first).apply("smin", run), row):
                        values = (x + (start + first + at)).floats(mask)
                        deviation = (values - mean).where(mask, 0)
                        counts.set((counts.get() + 1).where(mask, counts.get()))
                        run_sums.set(run_sums.get() + deviation)
                        run_squares.set(deviation.times_plus(deviation, run_squares.get()))
                    sums.set(sums.get() + run_sums.get())
                    squares.set(squares.get() + run_squares.get())
                mean += sums.get() / counts.get().apply("maxnum", 1)
            for index, value in enumerate((counts.get(), mean, squares.get())):
                (moments + ((number * 3 + index) * row + column)).store(value)


def _scale(code: Code, is_half: bool) -> None:
    """Write (x - mean) * scale + bias, given a row of each of those terms."""
    x, result = (code.array(name, "i16" if is_half else "float") for name in ("x", "result"))
    (count, row, chunk), terms = map(code.integer, ("count", "row", "chunk")), code.array("terms")
    for number in code.shared_range(count.ceil_div(chunk)):
        left = (count - number * chunk).apply("smin", chunk)
        for first in code.range(left, row):
            for column, mask in code.vectors((left - first).apply("smin", row)):
                at = number * chunk + first + column
                mean, scale, bias = ((terms + (row * n + column)).vector() for n in range(3))
                (result + at).store_floats(
                    ((x + at).floats(mask) - mean).times_plus(scale, bias), mask
                )
