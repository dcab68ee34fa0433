"""Follows what a model's Python code does with tensors, where that is no operator of torch's."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from blockpredict.models.tracing.errors import RankError

_CPU = torch.device("cpu")
_DEVICE_TESTS = {"is_meta", "is_cuda", "is_cpu", "is_mps"}
_CASTS = {"float", "half", "bfloat16", "type"}
_LISTS = (list, tuple, range, np.ndarray)
_PRODUCTS = {"linear", "matmul", "__matmul__"}
_MAY_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to", *_CASTS}


class Listener(Protocol):
    """What `PythonCalls` reports to. See `Tracer`."""

    hidden: str | None
    shape: tuple[int, ...]

    def assign_data(self, tensor: Tensor, source: Tensor) -> None: ...

    def as_possible_copy(self, result: Tensor, source: Tensor, is_cast: bool, /) -> Tensor: ...


class PythonCalls(TorchFunctionMode):
    """Shows meta tensors to a model as if they were on the CPU, and reports aliases to the tracer.

    So whatever the model moves to its input's device stays on the CPU, and keeps its values.
    """

    def __init__(self, tracer: Listener) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        if not (args and isinstance(tensor := args[0], Tensor)):
            return function(*args, **kwargs)
        if name in ("__get__", "__set__"):
            return self._attribute(function, args)
        if name == "conv3d" and tensor.ndim == 4 and len(self._tracer.shape) == 2:
            # torch would take the batch for channels, and the channels for z.
            raise RankError("it convolves in 3D, so model.axes and model.input_shape need 3 axes")
        if tensor.is_meta:
            result = self._on_meta(function, name, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if name not in _MAY_COPY or not isinstance(result, Tensor):
            return result
        is_cast = name in _CASTS or torch.float32 in (*args[1:], kwargs.get("dtype"))
        is_certain = name == "to" and not is_cast and "memory_format" not in kwargs
        if is_certain or not result.is_floating_point():
            return result
        return self._tracer.as_possible_copy(result, tensor, is_cast)

    def _attribute(self, access: Any, args: Any) -> Any:
        tensor, name = args[0], getattr(access.__self__, "__name__", None)
        if name == "data" and access.__name__ == "__set__":
            return self._tracer.assign_data(*args)
        if name in _DEVICE_TESTS:
            self._tracer.hidden = "its code tests the device, so a trace may not show what it does"
        if tensor.is_meta and name in ("device", "is_cpu"):
            return _CPU if name == "device" else True
        return access(*args)

    def _on_meta(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, *others = args
        if name == "cpu":
            return tensor
        if name in ("new", "new_tensor") or (name == "type" and not others and not kwargs):
            return function(torch.empty(0, dtype=tensor.dtype), *others, **kwargs)
        if name == "type" and others and not isinstance(others[0], torch.dtype):
            return tensor.to(torch.empty(0).type(others[0]).dtype)
        if name in _PRODUCTS:  # torch then makes it one product of two matrices
            tensor = tensor.contiguous()
        if name in ("__getitem__", "__setitem__"):
            others = [_with_values(others[0]), *others[1:]]
        if name == "__setitem__" and isinstance(others[1], int | float):
            others[1] = torch.tensor(others[1], dtype=tensor.dtype)
        if name in ("to", "type_as"):
            others = [_as_meta(other) for other in others]
        if "device" in kwargs:
            kwargs = kwargs | {"device": _as_meta(kwargs["device"])}
        if not torch.is_autocast_enabled("cpu"):
            return function(tensor, *others, **kwargs)
        self._tracer.hidden = "it turns autocast on"
        with torch.autocast("cpu", enabled=False):  # which would cast only the weights
            return function(tensor, *others, **kwargs)


def _with_values(index: Any) -> Any:
    """Return an index whose lists are tensors on the CPU. torch would make them meta tensors."""
    if not isinstance(index, tuple):
        return index
    return tuple(torch.tensor(i) if isinstance(i, _LISTS) and np.size(i) else i for i in index)


def _as_meta(target: Any) -> Any:
    """Return an argument of `Tensor.to` with the meta device in place of the CPU."""
    if isinstance(target, Tensor) and target.is_cpu:
        with torch._C._DisableTorchDispatch():
            return torch.empty(0, dtype=target.dtype, device="meta")
    return "meta" if isinstance(target, str | torch.device) and str(target) == "cpu" else target
