"""Recognising a convolution among the calls that a model makes."""

from typing import Any

import torch
from torch import Tensor

from blockpredict.engine.kernels.direct import Convolution

_aten = torch.ops.aten
_PLAIN = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_PLAIN[:5], "output_padding", "groups", "dilation")
_EITHER = (*_PLAIN[:6], "transposed", "output_padding", "groups")
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys(
        (torch.conv2d, torch.conv3d, _aten.conv2d.default, _aten.conv3d.default), _PLAIN
    ),
    **dict.fromkeys((torch.conv_transpose2d, _aten.conv_transpose2d.input), _TRANSPOSED),
    **dict.fromkeys((torch.conv_transpose3d, _aten.conv_transpose3d.input), _TRANSPOSED),
    **dict.fromkeys((_aten.convolution.default, _aten._convolution.default), _EITHER),
    _aten.mkldnn_convolution.default: (*_PLAIN[:3], "padding", "stride", *_PLAIN[5:]),
}


def convolution_in(function: Any, args: Any, kwargs: Any) -> tuple[Tensor, Convolution] | None:
    """Return the input and the layer of a call, if it convolves a batch in 2D or 3D."""
    if (names := _ARGUMENTS.get(function)) is None:
        return None
    named = dict(zip(names, args, strict=False)) | (kwargs or {})
    x, weight = named["input"], named["weight"]
    if isinstance(named.get("padding"), str) or not x.ndim == weight.ndim in (4, 5):
        return None

    def sizes(name: str, default: int) -> list[int]:
        value = named.get(name, default)
        given = [value] if isinstance(value, int) else list(value)
        return given * (x.ndim - 2) if len(given) == 1 else given

    is_transposed = named.get("transposed", names is _TRANSPOSED)
    return x, Convolution(
        weight,
        named.get("bias"),
        sizes("stride", 1),
        sizes("padding", 0),
        sizes("dilation", 1),
        named.get("groups", 1),
        sizes("output_padding", 0) if is_transposed else None,
    )
