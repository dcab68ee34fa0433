"""Giving an unchanged torch model the fastest algorithm for each of its convolutions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from blockpredict.config import Precision
from blockpredict.engine.kernels.calls import convolution_in
from blockpredict.engine.kernels.convolutions import make_convolution
from blockpredict.engine.kernels.direct import Convolve
from blockpredict.engine.kernels.onednn import CpuKernels

_MOST_WEIGHTS = 2**22  # in a layer, since the tiles' budget counts no copies of them


class TunedLayers(CpuKernels):
    """A context in which convolutions with a model's own parameters use the fastest algorithm.

    It takes the place of `CpuKernels`, which would intercept each small step of an algorithm.
    """

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision = precision
        # By layer: the state of its parameters, its function, and the parameters themselves.
        self._known: dict[str, tuple[object, Convolve, list[Tensor]]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if call := convolution_in(function, args, kwargs):
            x, layer = call
            weight, bias, device = layer.weight, layer.bias, x.device.type
            owned = [weight] if bias is None else [weight, bias]
            casts = torch.is_autocast_enabled(device) and weight.dtype == torch.float32
            if (
                all(type(p) is Parameter and not p.is_inference() for p in owned)
                and (x.device == weight.device and (casts or x.dtype == weight.dtype))
                and weight.numel() <= _MOST_WEIGHTS
            ):
                dtype = torch.get_autocast_dtype(device) if casts else weight.dtype
                key = repr((id(weight), id(bias), layer.settings, dtype))
                state = [(p.data_ptr(), p._version) for p in owned]
                with torch.autocast(device, enabled=False):
                    if key not in self._known or self._known[key][0] != state:
                        convolve = make_convolution(layer.to(dtype), self._precision)
                        self._known[key] = (state, convolve, owned)
                    return self._known[key][1](x.to(dtype))
        return super().__torch_function__(function, types, args, kwargs)
