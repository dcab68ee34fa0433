"""Keeping a CPU's convolutions in oneDNN, and its tensors in channels-last."""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from blockpredict.engine.kernels.norms import NORMS, call_norm

_CONVOLUTIONS = {torch.conv2d: 2, torch.conv3d: 3}


class _CpuKernels(TorchFunctionMode):
    """Sends every convolution that oneDNN supports to oneDNN, and norms to `call_norm`.

    torch leaves the last axis out when it judges whether a convolution is worth that, so thin
    tiles would get a fallback that takes several times the time and the memory.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in NORMS and args:
            return call_norm(function, *args, **kwargs or {})
        ndim = _CONVOLUTIONS.get(function)
        if ndim and len(args) == 7 and not isinstance(args[4], str):
            x, weight, bias, stride, padding, dilation, groups = args
            is_plain = x.ndim == weight.ndim and x.dtype == weight.dtype
            if is_plain and onednn_computes(x.dtype) and not torch.is_autocast_enabled("cpu"):
                padding, stride, dilation = (
                    [n] * ndim if isinstance(n, int) else n for n in (padding, stride, dilation)
                )
                return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
        return function(*args, **kwargs or {})


def onednn_computes(dtype: torch.dtype) -> bool:
    """Whether oneDNN is there, and has this CPU's own arithmetic for a dtype."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    in_hardware = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(dtype == torch.float32 or in_hardware)


def is_x86() -> bool:
    """Whether this CPU is one for which torch packs oneDNN's weights: x86, with AVX2 or more."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def fast_convolutions(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a CPU's convolutions use oneDNN. Other devices need none."""
    return _CpuKernels() if device.type == "cpu" else contextlib.nullcontext()
