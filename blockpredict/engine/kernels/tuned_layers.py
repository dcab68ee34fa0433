"""Giving an unchanged torch model the fastest algorithm for each of its convolutions."""

from typing import Any

import torch
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from blockpredict.config import Precision
from blockpredict.engine.kernels.convolutions import make_convolution
from blockpredict.engine.kernels.timing import Convolve

# Winograd's algorithm holds four more copies of a weight, which the tiles' budget does not count.
_LARGEST_WEIGHT = 2**22  # values


class TunedLayers(TorchFunctionMode):
    """A context in which convolutions with a model's own parameters use `make_convolution`."""

    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision = precision
        # By layer: the state of its parameters, its function, and the parameters themselves.
        self._known: dict[str, tuple[object, Convolve, list[Parameter]]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.conv2d, torch.conv3d) and len(args) == 7:
            x, weight, bias, *sizes, groups = args
            owned = [weight] if bias is None else [weight, bias]
            if (
                all(type(p) is Parameter and not p.is_inference() for p in owned)
                and all(isinstance(size, tuple) for size in sizes)
                and (x.ndim, x.dtype, x.device) == (weight.ndim, weight.dtype, weight.device)
                and weight.numel() <= _LARGEST_WEIGHT
                and not torch.is_autocast_enabled(x.device.type)
            ):
                layer = repr((id(weight), id(bias), sizes, groups))
                state = [(p.data_ptr(), p._version) for p in owned]
                if layer not in self._known or self._known[layer][0] != state:
                    stride, padding, dilation = sizes
                    convolve = make_convolution(
                        weight, bias, stride, padding, dilation, groups, self._precision
                    )
                    self._known[layer] = (state, convolve, owned)
                return self._known[layer][1](x)
        return function(*args, **kwargs or {})
