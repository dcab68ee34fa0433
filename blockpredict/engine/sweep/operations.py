"""Turning each layer into functions of parts, with its weights on the device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from blockpredict.config import Precision
from blockpredict.engine.kernels.convolutions import fold_batch_norm, make_convolution
from blockpredict.engine.kernels.direct import Convolution
from blockpredict.engine.kernels.int8_layers import Int8Layers
from blockpredict.engine.sweep.layers import Layer
from blockpredict.models.tracing.graph import Node

Function = Callable[[Sequence[Tensor]], Tensor]

_aten = torch.ops.aten
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_IN_PLACE = {
    getattr(_aten, name).default: getattr(_aten, f"{name}_").default
    for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "hardtanh", "sigmoid", "tanh")
}


class LayerError(RuntimeError):
    """Raised when an operator fails on a part."""


@dataclass(frozen=True)
class Operation:
    """What a layer does: `start` on its operands, then `finish` on the wanted part of that."""

    first: Function
    following: Sequence[Function]
    dtype: torch.dtype | None  # what the operands must be, if it matters

    def start(self, inputs: Sequence[Tensor]) -> Tensor:
        return _apply(self.first, inputs)

    def finish(self, values: Tensor) -> Tensor:
        for function in self.following:
            values = _apply(function, [values])
        return values


def _apply(function: Function, inputs: Sequence[Tensor]) -> Tensor:
    try:
        return function(inputs)
    except (RuntimeError, ValueError, IndexError) as error:
        raise LayerError(str(error)) from error


def operation_of(
    layer: Layer, device: torch.device, precision: Precision, int8: Int8Layers | None = None
) -> Operation:
    """Prepare a layer. In 16 bits, convolutions cast their input, and the rest follows suit."""
    node, *following = layer.nodes
    first: Function
    dtype = None
    if node.kind == "convolution":
        dtype = _HALVES.get(precision, node.dtype)
        is_foldable = node.named["groups"] == 1 or not node.named["transposed"]
        folds = following and following[0].kind == "batch_norm" and is_foldable
        plain = _convolution(node, following.pop(0) if folds else None, device).to(dtype)
        if following and (slope := _slope_of(following[0])) is not None:
            plain, following = replace(plain, slope=slope), following[1:]
        quantized = int8.make(plain, node.named["weight"]) if int8 else None
        first = functools.partial(_on_first, quantized or make_convolution(plain, precision))
    elif node.kind == "input" or (node.kind == "pad" and not any(node.args[1])):
        first = _unchanged
    else:
        first = _max_pooling(node) or _replay(node, device, owns_input=False)
    # An input may be read by several layers, and a pad may be a view of its operand.
    owned, functions = node.kind == "convolution" or _makes_new_tensor(node), []
    for later in following:
        functions.append(_replay(later, device, owned))
        # The values of an expanded tensor share their memory.
        owned = (owned and later.kind != "resize") or _makes_new_tensor(later)
    return Operation(first, functions, dtype)


def _slope_of(node: Node) -> float | None:
    """Return the slope below 0 of any kind of ReLU, or None for another operator."""
    name = node.operator.name().removeprefix("aten::").removesuffix("_")
    if name in ("prelu", "_prelu_kernel") and isinstance(slopes := node.args[1], Tensor):
        return slopes.item() if slopes.numel() == 1 else None
    return node.named["negative_slope"] if name == "leaky_relu" else 0 if name == "relu" else None


def _unchanged(inputs: Sequence[Tensor]) -> Tensor:
    return inputs[0]


def _makes_new_tensor(node: Node) -> bool:
    return node.kind in ("other", "batch_norm") and not node.operator.is_view


def _on_first(function: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> Tensor:
    return function(inputs[0])


def _convolution(node: Node, norm: Node | None, device: torch.device) -> Convolution:
    """Return a convolution with no padding of its own: its operand comes padded."""
    named, ndim = node.named, len(node.shape) - 2
    weight, bias = _moved(named["weight"], device), _moved(named["bias"], device)
    if norm:
        names = ("running_mean", "running_var", "weight", "bias")
        mean, var, gamma, beta = (_moved(norm.named[name], device) for name in names)
        eps, is_transposed = norm.named["eps"], named["transposed"]
        weight, bias = fold_batch_norm(weight, bias, mean, var, gamma, beta, eps, is_transposed)
    windows = [node.receptive_fields[node.dims.index(2 + i)].window for i in range(ndim)]
    stride, none, groups = [window.stride for window in windows], [0] * ndim, named["groups"]
    dilation = (list(named["dilation"]) * ndim)[:ndim]
    gaps = None
    if named["transposed"]:
        sides = zip(windows, weight.shape[2:], dilation, strict=True)
        gaps = [window.extent - (side - 1) * apart - 1 for window, side, apart in sides]
    return Convolution(weight, bias, stride, none, dilation, groups, gaps)


def _moved(tensor: Any, device: torch.device) -> Any:
    return None if tensor is None else tensor.detach().to(device)


def _max_pooling(node: Node) -> Function | None:
    """Return max pooling over cells that tile the input, or None for any other operator.

    torch's own also finds each maximum's place, which takes several times as long.
    """
    windows = [receptive_field.window for receptive_field in node.receptive_fields]
    is_plain = all(window.extent == window.stride and not window.padding for window in windows)
    if "max_pool" not in node.operator.name() or node.named["ceil_mode"] or not is_plain:
        return None
    if max(torch.tensor(node.named["dilation"]).flatten().tolist()) > 1:
        return None
    sides = [(dim, w.stride) for dim, w in zip(node.dims, windows, strict=True) if w.stride > 1]

    def pool(inputs: Sequence[Tensor]) -> Tensor:
        values = inputs[0]
        for dim, side in sides:
            values = functools.reduce(torch.maximum, values.unfold(dim, side, side).unbind(-1))
        return values

    return pool if sides else None


def _replay(node: Node, device: torch.device, owns_input: bool) -> Function:
    """Return a function that calls a node's operator as it was captured, but on parts."""
    if node.kind == "reshape":
        return lambda inputs: inputs[0].reshape(_shape_for(node, inputs[0]))
    operator = _IN_PLACE.get(node.operator, node.operator) if owns_input else node.operator
    copies = operator._schema.is_mutable and not owns_input
    leaves, structure = tree_flatten((node.args, node.kwargs))

    @functools.cache
    def constants(dtype: torch.dtype) -> list[Any]:
        # Running statistics would lose too many digits in 16 bits.
        casts = dtype in _HALVES.values() and node.kind != "batch_norm"
        moved = [_moved(leaf, device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return [leaf.to(dtype) if casts and _is_float32(leaf) else leaf for leaf in moved]

    def replay(inputs: Sequence[Tensor]) -> Tensor:
        partials = iter([inputs[0].clone(), *inputs[1:]] if copies else inputs)
        filled = [next(partials) if isinstance(v, Node) else v for v in constants(inputs[0].dtype)]
        args, kwargs = tree_unflatten(filled, structure)
        if node.kind == "resize":
            args = (args[0], _shape_for(node, inputs[0])[-len(args[1]) :], *args[2:])
        result: Tensor = tree_leaves(operator(*args, **kwargs))[node.result]
        return result

    return replay


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.ndim > 0


def _shape_for(node: Node, partial: Tensor) -> list[int]:
    """Return the shape of a node's result for a part of its input."""
    shape, source = [len(partial), *node.shape[1:]], node.inputs[0]
    for dim, stride, old_dim, old in zip(
        node.dims, node.strides, source.dims, source.strides, strict=True
    ):
        shape[dim] = int(partial.shape[old_dim] * old / stride)
    return shape
