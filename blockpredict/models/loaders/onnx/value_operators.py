"""The shape proxy's operators that compute values: voxel by voxel, or over whole axes."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from blockpredict.models.loaders.onnx.call import (
    NodeCall,
    Operator,
    UnsupportedNodeError,
    as_tensor,
)

# All have one geometry, so one smooth function stands for them. Other inputs are parameters.
_UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Cast CastLike Ceil Celu Clip Cos Cosh DequantizeLinear Elu
    Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not
    QuantizeLinear Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Swish Tan Tanh ThresholdedRelu
"""
_BROADCASTING = """
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub
    Sum Where Xor
"""
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def _unary(call: NodeCall) -> torch.Tensor:
    call.attributes.clear()
    # A bound of Clip may come from the voxels, as the tile's maximum does.
    others = [value for value in call.inputs[1:] if isinstance(value, torch.Tensor)]
    return functional.leaky_relu(functools.reduce(torch.add, others, call.x), 0.5)


def _broadcasting(call: NodeCall) -> torch.Tensor:
    call.ignore("fmod")
    return functools.reduce(torch.add, call.tensors())


def _dropout(call: NodeCall) -> torch.Tensor:
    call.ignore("ratio", "seed")
    if any(call.numbers(2)):  # training_mode
        raise UnsupportedNodeError
    return call.x


def _batch_norm(call: NodeCall) -> torch.Tensor:
    call.ignore("epsilon", "momentum")
    call.require("training_mode", 0)
    call.require("spatial", 1)
    scale, bias, mean, variance = (call.weight(index) for index in range(1, 5))
    return functional.batch_norm(call.x, mean, variance, scale, bias)


def _instance_norm(call: NodeCall) -> torch.Tensor:
    call.ignore("epsilon")
    return functional.instance_norm(call.x, weight=call.weight(1), bias=call.weight(2))


def _group_norm(call: NodeCall) -> torch.Tensor:
    call.ignore("epsilon", "stash_type")
    return functional.group_norm(call.x, call.take("num_groups"))


def _layer_norm(call: NodeCall) -> torch.Tensor:
    call.ignore("epsilon", "stash_type")
    x, *affine = call.tensors()
    return functools.reduce(
        torch.add, affine, functional.layer_norm(x, x.shape[call.take("axis", -1) :])
    )


def _softmax(call: NodeCall) -> torch.Tensor:
    x = call.x
    if call.opset >= 13:
        return x.softmax(call.take("axis", -1))
    # Before that, it was over the given axis and all that follow.
    for axis in range(call.take("axis", 1) % x.ndim, x.ndim):
        x = x.softmax(axis)
    return x


def _reduce(call: NodeCall) -> torch.Tensor:
    axes, keep = call.numbers(1, "axes"), bool(call.take("keepdims", 1))
    if call.take("noop_with_empty_axes", 0) and not axes:
        return call.x
    return call.x.mean(axes or list(range(call.x.ndim)), keep)


def _arg_extreme(call: NodeCall) -> torch.Tensor:
    call.ignore("select_last_index")
    return call.x.mean(call.take("axis", 0), bool(call.take("keepdims", 1)))


def _global_pool(call: NodeCall) -> torch.Tensor:
    call.ignore("p")
    return call.x.mean(list(range(2, call.x.ndim)), keepdim=True)


def _gemm(call: NodeCall) -> torch.Tensor:
    call.ignore("alpha", "beta")
    left, right, *bias = call.tensors()
    product = (left.T if call.take("transA") else left) @ (
        right.T if call.take("transB") else right
    )
    return functools.reduce(torch.add, bias, product)


def _each(names: str, operator: Operator, spell: Callable[[str], str] = str) -> dict[str, Operator]:
    return dict.fromkeys(map(spell, names.split()), operator)


OPERATORS: dict[str, Operator] = {
    **_each(_UNARY, _unary),
    **_each(_BROADCASTING, _broadcasting),
    **_each(_REDUCTIONS, _reduce, "Reduce{}".format),
    **_each("ArgMax ArgMin", _arg_extreme),
    **_each("GlobalAveragePool GlobalLpPool GlobalMaxPool", _global_pool),
    **_each("Hardmax LogSoftmax Softmax", _softmax),
    "BatchNormalization": _batch_norm,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "MatMul": lambda call: call.x @ as_tensor(call.inputs[1]),
}
