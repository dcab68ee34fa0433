"""ONNX's operators that read a window of voxels: convolutions, pools and resizing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from blockpredict.models.loaders import any_size
from blockpredict.models.loaders.onnx.axis_operators import over_space, pad_spatially
from blockpredict.models.loaders.onnx.call import NodeCall, Operator, UnsupportedNodeError

_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
_ROUNDINGS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}


class _Window:
    """The attributes that convolutions and pools share. All are per spatial axis."""

    def __init__(self, call: NodeCall, kernel: Sequence[int] = ()) -> None:
        self.size = np.array(call.x.shape[2:])
        self.ndim = ndim = len(self.size)
        if ndim not in (1, 2, 3):
            raise UnsupportedNodeError
        self.kernel = list(call.take("kernel_shape", kernel))
        self.strides = tuple(call.take("strides", [1] * ndim))
        self.dilations = tuple(call.take("dilations", [1] * ndim))
        self.extent = (np.array(self.kernel) - 1) * self.dilations + 1
        self.auto_pad = call.take("auto_pad", "NOTSET")
        pads = call.take("pads", [0] * 2 * ndim)
        if self.auto_pad == "VALID":
            pads = [0] * 2 * ndim
        self.before, self.after = pads[:ndim], pads[ndim:]

    def pad_automatically(self) -> None:
        if self.auto_pad.startswith("SAME"):
            total = (self.size - 1) // self.strides * self.strides + self.extent - self.size
            if max(self.dilations) > 1:  # onnxruntime departs from the standard there
                raise UnsupportedNodeError
            self.split_padding(np.where(total == -1, 0, total))

    def split_padding(self, total: NDArray[Any]) -> None:
        """Split each axis's total padding between its two ends, as `auto_pad` says."""
        if total.min() < 0:
            raise UnsupportedNodeError
        less, more = (total // 2).tolist(), (total - total // 2).tolist()
        self.before, self.after = (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)

    def padded(
        self, x: torch.Tensor, most: Sequence[float], fill: float = 0
    ) -> tuple[torch.Tensor, tuple[int, ...]]:
        """Return the input and the padding to pass to torch's operator.

        That takes only symmetric padding up to `most`, so any other is applied here.
        """
        if self.before == self.after and all(np.less_equal(self.before, most)):
            return x, tuple(self.before)
        return pad_spatially(x, self.before, self.after, fill=fill), (0,) * self.ndim

    def operator(self, name: str) -> Any:
        return getattr(functional, f"{name}{self.ndim}d")


def _conv(call: NodeCall) -> torch.Tensor:
    window = _Window(call, call.inputs[1].shape[2:])
    window.pad_automatically()
    x, padding = window.padded(call.x, [np.inf])
    result: torch.Tensor = window.operator("conv")(
        x,
        call.weight(1),
        call.weight(2),
        window.strides,
        padding,
        window.dilations,
        call.take("group", 1),
    )
    return result


def _conv_transpose(call: NodeCall) -> torch.Tensor:
    window = _Window(call, call.inputs[1].shape[2:])
    extra = call.take("output_padding", [0] * window.ndim)
    full = (window.size - 1) * window.strides + window.extent + extra
    if wanted := call.take("output_shape"):
        growth = (window.size - call.exported[2:]) * window.strides
        window.split_padding(full - growth - wanted[-window.ndim :])
    elif window.auto_pad.startswith("SAME"):
        window.split_padding(full - window.size * window.strides)
    even = window.before == window.after
    result: torch.Tensor = window.operator("conv_transpose")(
        call.x,
        call.weight(1),
        call.weight(2),
        window.strides,
        window.before if even else 0,
        extra,
        call.take("group", 1),
        window.dilations,
    )
    kept: list[Any] = [..., *map(slice, window.before, (full - window.after).tolist())]
    return result if even else result[tuple(kept)]


def _pool(call: NodeCall, name: str) -> torch.Tensor:
    call.ignore("storage_order")  # of the indices
    window, ceil_mode = _Window(call), bool(call.take("ceil_mode", 0))
    window.pad_automatically()
    fill = -math.inf if name == "max_pool" else 0
    x, padding = window.padded(call.x, [size // 2 for size in window.kernel], fill)
    # Whether a last, partial window is kept depends on where the padding starts.
    if ceil_mode and (list(padding) != window.after or window.auto_pad != "NOTSET"):
        raise UnsupportedNodeError
    options: dict[str, Any] = {"ceil_mode": ceil_mode}
    if name == "avg_pool":
        counts_padding = bool(call.take("count_include_pad", 0))
        is_padded_here = x.shape != call.x.shape
        call.changes_values(max(window.dilations) > 1 or (is_padded_here and not counts_padding))
        options |= {"count_include_pad": counts_padding} if max(window.dilations) == 1 else {}
    if max(window.dilations) > 1:
        name, options["dilation"] = "max_pool", window.dilations
    result: torch.Tensor = window.operator(name)(
        x, window.kernel, window.strides, padding, **options
    )
    return result


def _lp_pool(call: NodeCall) -> torch.Tensor:
    call.changes_values()
    call.ignore("p")
    return _pool(call, "avg_pool")


class _Resize:
    """A Resize or Upsample node's settings, with the output size and scale of every axis."""

    def __init__(self, call: NodeCall) -> None:
        call.ignore("extrapolation_value")  # of a mode that is unsupported
        call.require("antialias", 0)
        call.require("keep_aspect_ratio_policy", "stretch")
        shape, modern = call.x.shape, call.opset >= 11
        self.mode = call.take("mode", "nearest")
        cubic = call.take("cubic_coeff_a", -0.75), call.take("exclude_outside", 0)
        call.changes_values(self.mode == "cubic" and cubic != (-0.75, 0))
        self.origin = call.take(
            "coordinate_transformation_mode", "half_pixel" if modern else "asymmetric"
        )
        self.rounding = call.take("nearest_mode", "round_prefer_floor" if modern else "floor")
        given_scales, given_sizes = call.numbers(2 if modern else 1, "scales"), call.numbers(3)
        self.by_size = bool(given_sizes)
        self.sizes, self.scales = list(shape), [1.0] * len(shape)
        for index, axis in enumerate(call.take("axes", range(len(shape)))):
            if given_sizes:
                (self.sizes[axis],) = any_size.resized(
                    [call.exported[axis]], [shape[axis]], [given_sizes[index]]
                )
                self.scales[axis] = self.sizes[axis] / shape[axis]
            else:
                self.scales[axis] = given_scales[index]
                self.sizes[axis] = int(np.float32(self.scales[axis]) * np.float32(shape[axis]))
        if not modern and min(self.scales) < 1:
            raise UnsupportedNodeError

    def interpolate(self, x: torch.Tensor, space: slice) -> torch.Tensor:
        sizes, scales = self.sizes[space], self.scales[space]
        if self.mode == "nearest":
            axes = list(zip(x.shape[2:], sizes, scales, strict=True))
            options = {"mode": _nearest_mode(axes, self.origin, self.rounding)}
        else:
            options = _smooth_mode(self.mode, self.origin, sizes)
        target = {"size": sizes} if self.by_size else {"scale_factor": scales}
        result: torch.Tensor = functional.interpolate(x, **target, **options)  # type: ignore[arg-type]
        if list(result.shape[2:]) != sizes:
            raise UnsupportedNodeError
        return result


def _resize(call: NodeCall) -> torch.Tensor:
    resize = _Resize(call)
    return over_space(call.x, [scale != 1 for scale in resize.scales], resize.interpolate)


def _nearest_mode(axes: list[tuple[int, int, float]], origin: str, rounding: str) -> str:
    """Return the one of torch's two nearest modes that picks ONNX's source for every voxel."""
    for mode, shift in (("nearest", 0.0), ("nearest-exact", 0.5)):
        if all(
            np.array_equal(
                _ROUNDINGS[rounding](_positions(old, new, scale, origin)).clip(0, old - 1),
                np.floor((np.arange(new) + shift) / scale).clip(0, old - 1),
            )
            for old, new, scale in axes
        ):
            return mode
    raise UnsupportedNodeError


def _positions(old: int, new: int, scale: float, origin: str) -> NDArray[Any]:
    index = np.arange(new)
    if origin == "asymmetric":
        return index / scale
    if origin == "half_pixel" or (origin == "pytorch_half_pixel" and new > 1):
        return (index + 0.5) / scale - 0.5
    if origin == "tf_half_pixel_for_nn":
        return (index + 0.5) / scale
    raise UnsupportedNodeError


def _smooth_mode(mode: str, origin: str, sizes: list[int]) -> dict[str, Any]:
    centred = origin == "half_pixel" or (origin == "pytorch_half_pixel" and min(sizes) > 1)
    name = {"linear": _LINEAR, "cubic": {2: "bicubic"}}.get(mode, {}).get(len(sizes))
    if name is None or not (centred or origin == "align_corners"):
        raise UnsupportedNodeError
    return {"mode": name, "align_corners": not centred}


OPERATORS: dict[str, Operator] = {
    "AveragePool": lambda call: _pool(call, "avg_pool"),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "LpPool": _lp_pool,
    "MaxPool": lambda call: _pool(call, "max_pool"),
    "Resize": _resize,
    "Upsample": _resize,
}
