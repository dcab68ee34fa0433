"""Faster ways to run the same arithmetic."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import instance_norm
from torch.overrides import TorchFunctionMode

from blockpredict.config.own_modules import OwnModules
from blockpredict.errors import StopRunError, describe

_CONVOLUTIONS = {torch.conv2d: 2, torch.conv3d: 3}
# Beyond so many tile shapes, torch runs further ones uncompiled.
_MOST_COMPILED_SHAPES = 16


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


def emulation_warning(precision: str, device: torch.device) -> str | None:
    """Return a warning if a GPU has no arithmetic of its own for a precision."""
    on_gpu = precision == "bfloat16" and device.type == "cuda"
    if not on_gpu or torch.cuda.get_device_capability(device)[0] >= 8:
        return None
    return (
        f"{torch.cuda.get_device_name(device)} only emulates bfloat16, which is slow. "
        "Set model.precision to float16, and start again with --overwrite."
    )


def compiled(member: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a model once for each shape: with symbolic sizes, 3D convolutions fail to compile."""
    OwnModules.give_unique_names()
    try:
        with warnings.catch_warnings(action="ignore"):
            function = torch.compile(member, dynamic=False)
    except Exception as error:
        raise _refusal(error) from error

    def forward(*inputs: Tensor) -> Any:
        try:
            with torch._dynamo.config.patch(cache_size_limit=_MOST_COMPILED_SHAPES):
                return function(*inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise _refusal(error) from error

    return forward


def _refusal(error: Exception) -> StopRunError:
    cause = describe(error).split("\n\n")[0]
    return StopRunError(
        f"torch.compile can't compile this model here: {cause}\nIt needs a C++ compiler, and on "
        "a GPU also Triton. Install them, or set model.compile to false."
    )
