"""Keeping a CPU's convolutions in oneDNN, and its tensors in channels-last."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from blockpredict.engine.kernels.norms import NORMS, call_norm

_CONVOLUTIONS = {torch.conv2d: 2, torch.conv3d: 3}


class CpuKernels(TorchFunctionMode):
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
            stride, padding, dilation = (
                [n] * ndim if isinstance(n, int) else n for n in (stride, padding, dilation)
            )
            if x.ndim == weight.ndim and is_miscomputed(x, weight, stride, padding, dilation):
                return in_float64(x, weight, bias, stride, padding, dilation, groups)
            is_plain = x.ndim == weight.ndim and x.dtype == weight.dtype
            if is_plain and onednn_computes(x.dtype) and not torch.is_autocast_enabled("cpu"):
                return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
        return function(*args, **kwargs or {})


def is_miscomputed(x: Tensor, weight: Tensor, *settings: Sequence[int]) -> bool:
    """Whether oneDNN may get a convolution wrong, given its stride, padding and dilation.

    It does, as of torch 2.6 to 2.13, for some inputs of one channel whose result is one voxel thick
    along an axis that is strided or padded.
    """
    axes = zip(x.shape[2:], weight.shape[2:], *settings, strict=False)
    return x.shape[1] == 1 and any(
        (s > 1 or p > 0) and n + 2 * p - d * (k - 1) <= s for n, k, s, p, d in axes
    )


def in_float64(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Convolve without oneDNN, which has no float64. The result has the input's dtype."""
    convolve = torch.conv3d if x.ndim == 5 else torch.conv2d
    bias = None if bias is None else bias.double()
    return convolve(x.double(), weight.double(), bias, *settings).to(x.dtype)


def onednn_computes(dtype: torch.dtype) -> bool:
    """Whether oneDNN is there, and has this CPU's own arithmetic for a dtype."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    in_hardware = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(dtype == torch.float32 or in_hardware)


def has_matrix_units() -> bool:
    """Whether this CPU has Intel's AMX, with which oneDNN is many times as fast in 16 bits."""
    return bool(torch.cpu._is_amx_tile_supported())


def fast_convolutions(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which a CPU's convolutions use oneDNN. Other devices need none."""
    return CpuKernels() if device.type == "cpu" else contextlib.nullcontext()
