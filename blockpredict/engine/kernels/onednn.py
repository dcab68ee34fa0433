"""Keeping a CPU's convolutions in oneDNN, and its tensors in channels-last."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import instance_norm
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = {torch.conv2d: 2, torch.conv3d: 3}


class _AlwaysOneDnn(TorchFunctionMode):
    """Sends every convolution that oneDNN supports to oneDNN.

    torch leaves the last axis out when it judges whether a convolution is worth that, so thin
    tiles would get a fallback that takes several times the time and the memory.
    InstanceNorm stays in channels-last, from which torch would convert.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is instance_norm and _is_plain_and_channels_last(args, kwargs):
            return _instance_norm(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        ndim = _CONVOLUTIONS.get(function)
        if ndim and len(args) == 7 and not isinstance(args[4], str):
            x, weight, bias, stride, padding, dilation, groups = args
            if x.ndim == weight.ndim and x.dtype == weight.dtype and _is_supported(x.dtype):
                padding, stride, dilation = (
                    [n] * ndim if isinstance(n, int) else n for n in (padding, stride, dilation)
                )
                return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
        return function(*args, **kwargs or {})


def _is_plain_and_channels_last(args: Any, kwargs: Any) -> bool:
    """Whether an InstanceNorm has float32 in channels-last, and keeps no running statistics."""
    x, options = args[0], kwargs or {}
    is_plain = options.get("use_input_stats") and options.get("running_mean") is None
    is_last = x.shape[1] > 1 and x.ndim > 3 and x.movedim(1, -1).is_contiguous()
    return bool(is_plain and is_last and x.dtype == torch.float32 and not x.requires_grad)


def _instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    axes = list(range(2, x.ndim))
    each = (-1, *(1,) * len(axes))
    centred = x - x.mean(axes, keepdim=True)
    scale = (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    scale = scale if weight is None else scale * weight.view(each)
    if bias is None:
        return centred.mul_(scale)
    return torch.addcmul(bias.view(each), centred, scale, out=centred)


def _is_supported(dtype: torch.dtype) -> bool:
    in_hardware = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(dtype == torch.float32 or in_hardware)


def fast_convolutions(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a CPU's convolutions use oneDNN. Other devices need none."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return _AlwaysOneDnn() if device.type == "cpu" and usable else contextlib.nullcontext()
