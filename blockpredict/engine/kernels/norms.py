"""InstanceNorm and GroupNorm on a CPU, in channels-last.

torch's InstanceNorm converts to channels-first, and its channels-last GroupNorm loses digits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Statistics are summed in float32 over so many rows, of about so many values, and then in float64.
_ROWS, _ROW_VALUES = 256, 1024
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
    is_large = x[0].numel() >= _LEAST_VALUES and x.dtype != torch.float64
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
    channels, x = x.shape[1], _channels_last(x)
    result = torch.empty_like(x)
    weight, bias = (None if t is None else t.float() for t in (weight, bias))
    for sample, target in zip(x.movedim(1, -1), result.movedim(1, -1), strict=True):
        voxels = sample.view(-1, channels)
        mean, var = (t.repeat_interleave(channels // groups) for t in _statistics(voxels, groups))
        out = (target.view(-1, channels), mean.new_empty(0), mean.new_empty(0))
        torch.native_batch_norm(voxels, weight, bias, mean, var, False, 0, eps, out=out)
    return result


def _statistics(voxels: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Return each group's mean and variance in float32, given (voxel, channel)."""
    channels = voxels.shape[1]
    beside = max(1, min(_ROW_VALUES // channels, len(voxels) // _ROWS))  # voxels in a row
    whole = len(voxels) - len(voxels) % beside
    parts = [*voxels[:whole].view(-1, beside * channels).split(_ROWS)]
    parts += voxels[whole:].split(_ROWS) if whole < len(voxels) else ()
    # Running statistics in float32 make torch return float32 for 16 bits too. They are not used.
    unused = torch.zeros(beside * channels, dtype=torch.float32)
    running = [unused[: part.shape[1]] for part in parts]
    found = map(torch.batch_norm_update_stats, parts, running, running, [0.0] * len(parts))
    means, variances = (
        torch.cat(each).double().view(-1, groups, channels // groups)
        for each in zip(*found, strict=True)
    )
    rows = torch.tensor([len(part) for part in parts], dtype=torch.float64)
    counts = rows.repeat_interleave(torch.tensor([part.shape[1] // channels for part in parts]))
    shares = counts / len(voxels)
    mean = (shares[:, None] * means.mean(2)).sum(0)
    spread = variances + (means - mean[:, None]).square()
    return mean.float(), (shares[:, None] * spread.mean(2)).sum(0).float()
