"""ONNX's operators that compute values: voxel by voxel, or over whole axes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from blockpredict.models.loaders.onnx.axis_operators import exported_target, view
from blockpredict.models.loaders.onnx.call import NodeCall, Operator, UnsupportedNodeError

_SAME_NAME = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal Relu
    Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh
"""
_EPSILON = 1e-5
_FLOATS = (1, 10, 11, 16)  # as `onnx.TensorProto` numbers the types
_INTEGERS = {2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32, 7: torch.int64}
_BOOL = 9


def _unary(function: Callable[..., Tensor], **defaults: Any) -> Operator:
    """Return an operator that passes the tensor to a function, and then these attributes."""
    return lambda call: function(call.x, *(call.take(*item) for item in defaults.items()))


def _binary(function: Callable[[Any, Any], Tensor]) -> Operator:
    """Return an operator of Python's. A single number stays one, and so keeps its digits."""

    def operand(call: NodeCall, index: int) -> Any:
        value = call.inputs[index]
        return call.tensor(index) if isinstance(value, Tensor) or value.ndim else value.item()

    return lambda call: function(operand(call, 0), operand(call, 1))


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda call: functools.reduce(function, call.tensors())


def _same_geometry(call: NodeCall) -> Tensor:
    call.changes_values()
    call.attributes.clear()
    others = [value for value in call.inputs[1:] if isinstance(value, Tensor)]
    return functional.leaky_relu(functools.reduce(torch.add, others, call.x.float()), 0.5)


def _divide(call: NodeCall) -> Any:
    if next(value for value in call.inputs if isinstance(value, Tensor)).is_floating_point():
        return _binary(operator.truediv)(call)
    return torch.div(*call.tensors(), rounding_mode="trunc")


def _power(call: NodeCall) -> Any:
    call.changes_values(not call.x.is_floating_point())  # the result has the type of the base
    return _binary(operator.pow)(call)


def _cast(call: NodeCall) -> Tensor:
    call.ignore("saturate", "round_mode")  # of 8-bit floats
    if (to := call.take("to")) in _FLOATS:
        return call.x if call.x.is_floating_point() else call.x.to(call.context.dtype)
    if to == _BOOL:
        return call.x != 0
    return call.x.to(_INTEGERS[to]) if to in _INTEGERS else _same_geometry(call)


def _cast_like(call: NodeCall) -> Tensor:
    call.ignore("saturate", "round_mode")
    x, other = call.tensors()
    return x if x.is_floating_point() and other.is_floating_point() else x.to(other.dtype)


def _clip(call: NodeCall) -> Tensor:
    x = call.x
    for index, name in enumerate(("min", "max"), 1):
        if isinstance(bound := call.given(index), Tensor):  # such as the tile's maximum
            x = x.clamp(**{name: bound})
        elif numbers := call.numbers(index, name):
            x = x.clamp(**{name: numbers[0]})
    return x


def _prelu(call: NodeCall) -> Tensor:
    x, slope = call.tensors()
    by_channel = slope.ndim >= x.ndim - 1 > 0 and slope.shape[1 - x.ndim] == slope.numel()
    if (by_channel or slope.numel() == 1) and not isinstance(call.inputs[1], Tensor):
        return functional.prelu(x, slope.flatten())
    return torch.where(x < 0, x * slope, x)


def _dropout(call: NodeCall) -> Tensor:
    call.ignore("ratio", "seed")
    if any(call.numbers(2)):  # training_mode
        raise UnsupportedNodeError
    return call.x


def _batch_norm(call: NodeCall) -> Tensor:
    call.ignore("momentum")
    call.require("training_mode", 0)
    call.require("spatial", 1)
    scale, bias, mean, variance = (call.weight(index) for index in range(1, 5))
    epsilon = call.take("epsilon", _EPSILON)
    return functional.batch_norm(call.x, mean, variance, scale, bias, eps=epsilon)


def _instance_norm(call: NodeCall) -> Tensor:
    epsilon = call.take("epsilon", _EPSILON)
    return functional.instance_norm(call.x, weight=call.weight(1), bias=call.weight(2), eps=epsilon)


def _grouped_instance_norm(call: NodeCall) -> Tensor:
    """Translate a view, an InstanceNorm with no weights, and another view. See `group_norm`."""
    epsilon, grouped = (
        call.take("epsilon", _EPSILON),
        exported_target(call.exported, call.numbers(1)),
    )
    target = exported_target(grouped, call.numbers(2))
    (batch, channels), groups = (*call.exported, 0)[:2], grouped[1]
    if tuple(target) == call.exported and grouped[0] == batch and channels % groups == 0:
        return functional.group_norm(call.x, groups, eps=epsilon)
    normalized = functional.instance_norm(view(call, call.x, call.exported, grouped), eps=epsilon)
    return view(call, normalized, grouped, target)


def _group_norm(call: NodeCall) -> Tensor:
    call.ignore("stash_type")
    x, *affine = call.tensors()
    if len(affine[0]) != x.shape[1]:  # before opset 21, they are for each group
        affine = [values.repeat_interleave(x.shape[1] // len(values)) for values in affine]
    scale, bias = affine
    epsilon = call.take("epsilon", _EPSILON)
    return functional.group_norm(x, call.take("num_groups"), scale, bias, epsilon)


def _layer_norm(call: NodeCall) -> Tensor:
    call.ignore("stash_type")
    x, scale, *bias = call.tensors()
    shape, epsilon = x.shape[call.take("axis", -1) :], call.take("epsilon", _EPSILON)
    return functools.reduce(torch.add, bias, functional.layer_norm(x, shape, eps=epsilon) * scale)


def _softmax(call: NodeCall, is_log: bool = False) -> Tensor:
    x, axis = call.x, call.take("axis", -1 if call.opset >= 13 else 1) % call.x.ndim
    if call.opset >= 13 or axis == x.ndim - 1:
        return x.log_softmax(axis) if is_log else x.softmax(axis)
    # Before that, it was over the given axis and all that follow.
    logarithm = x - x.logsumexp(list(range(axis, x.ndim)), keepdim=True)
    return logarithm if is_log else logarithm.exp()


def _reduce(function: Callable[[Tensor, list[int], bool], Tensor]) -> Operator:
    def reduce(call: NodeCall) -> Tensor:
        axes, keep = call.numbers(1, "axes"), bool(call.take("keepdims", 1))
        if call.take("noop_with_empty_axes", 0) and not axes:
            call.changes_values()  # what comes before and after the sum still applies
            return call.x
        return function(call.x, axes or list(range(call.x.ndim)), keep)

    return reduce


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted(np.mod(axes, x.ndim).tolist(), reverse=True):
        x = x.prod(axis, keep)
    return x


def _arg_extreme(call: NodeCall, function: Callable[..., Tensor]) -> Tensor:
    call.changes_values(call.take("select_last_index", 0))
    return function(call.x, call.take("axis", 0), bool(call.take("keepdims", 1)))


def _global_pool(call: NodeCall, function: Callable[..., Tensor]) -> Tensor:
    return function(call.x, list(range(2, call.x.ndim)), True)


def _gemm(call: NodeCall) -> Tensor:
    left, right, *bias = call.tensors()
    left, right = left.T if call.take("transA") else left, right.T if call.take("transB") else right
    alpha, beta = call.take("alpha", 1), call.take("beta", 1)
    if bias:
        return torch.addmm(bias[0], left, right, alpha=alpha, beta=beta)
    return torch.mm(left, right).mul(alpha)


def _with_other_values(stand_in: Operator, *ignored: str) -> Operator:
    def run(call: NodeCall) -> Any:
        call.changes_values()
        call.ignore(*ignored)
        return stand_in(call)

    return run


OPERATORS: dict[str, Operator] = {
    **{name: _unary(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    "Celu": _unary(functional.celu, alpha=1.0),
    "Elu": _unary(functional.elu, alpha=1.0),
    "Gelu": lambda call: functional.gelu(call.x, approximate=call.take("approximate", "none")),
    "HardSigmoid": _unary(lambda x, a, b: (x * a + b).clamp(0, 1), alpha=0.2, beta=0.5),
    "HardSwish": _unary(functional.hardswish),
    "Identity": lambda call: call.x,
    "IsInf": _unary(
        lambda x, low, high: (x == -math.inf) & bool(low) | (x == math.inf) & bool(high),
        detect_negative=1,
        detect_positive=1,
    ),
    "LeakyRelu": _unary(functional.leaky_relu, alpha=0.01),
    "Mish": _unary(functional.mish),
    "Not": _unary(torch.logical_not),
    "Selu": _unary(lambda x, a, g: functional.elu(x, a) * g, alpha=1.67326319, gamma=1.05070102),
    "Softplus": _unary(functional.softplus),
    "Softsign": _unary(functional.softsign),
    "Swish": _unary(lambda x, alpha: x * torch.sigmoid(x * alpha), alpha=1.0),
    "ThresholdedRelu": _unary(lambda x, alpha: functional.threshold(x, alpha, 0), alpha=1.0),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Clip": _clip,
    "Dropout": _dropout,
    "PRelu": _prelu,
    "Add": _binary(operator.add),
    "Sub": _binary(operator.sub),
    "Mul": _binary(operator.mul),
    "Div": _divide,
    "Pow": _power,
    "Mod": lambda call: (torch.fmod if call.take("fmod", 0) else torch.remainder)(*call.tensors()),
    "Equal": _binary(operator.eq),
    "Greater": _binary(operator.gt),
    "GreaterOrEqual": _binary(operator.ge),
    "Less": _binary(operator.lt),
    "LessOrEqual": _binary(operator.le),
    "And": _variadic(torch.logical_and),
    "Or": _variadic(torch.logical_or),
    "Xor": _variadic(torch.logical_xor),
    "Max": _variadic(torch.maximum),
    "Min": _variadic(torch.minimum),
    "Sum": _variadic(torch.add),
    "Mean": lambda call: functools.reduce(torch.add, call.tensors()) / len(call.inputs),
    "Where": lambda call: torch.where(*call.tensors()),
    "ReduceL1": _reduce(lambda x, *over: x.abs().sum(*over)),
    "ReduceL2": _reduce(lambda x, *over: torch.linalg.vector_norm(x, 2, *over)),
    "ReduceLogSum": _reduce(lambda x, *over: x.sum(*over).log()),
    "ReduceLogSumExp": _reduce(torch.logsumexp),
    "ReduceMax": _reduce(torch.amax),
    "ReduceMean": _reduce(torch.mean),
    "ReduceMin": _reduce(torch.amin),
    "ReduceProd": _reduce(_product),
    "ReduceSum": _reduce(torch.sum),
    "ReduceSumSquare": _reduce(lambda x, *over: x.square().sum(*over)),
    "ArgMax": lambda call: _arg_extreme(call, torch.argmax),
    "ArgMin": lambda call: _arg_extreme(call, torch.argmin),
    "GlobalAveragePool": lambda call: _global_pool(call, torch.mean),
    "GlobalMaxPool": lambda call: _global_pool(call, torch.amax),
    "Softmax": _softmax,
    "LogSoftmax": lambda call: _softmax(call, is_log=True),
    "BatchNormalization": _batch_norm,
    "GroupedInstanceNormalization": _grouped_instance_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "Gemm": _gemm,
    "MatMul": lambda call: torch.matmul(*call.tensors()),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear", "Shrink"), _same_geometry),
    "GlobalLpPool": _with_other_values(lambda call: _global_pool(call, torch.mean), "p"),
    "Hardmax": _with_other_values(_softmax),
}
