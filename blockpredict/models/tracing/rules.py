"""One rule for each operator: where the axes are in its output, and how a sweep computes a part.

A rule returns the axis mapping, and notes the rest on its `Call`. An operator with no rule is
`unknown`, and the model is then measured with real passes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from blockpredict.models.tracing import spatial_rules
from blockpredict.models.tracing.axis_mapping import Axis, AxisMapping
from blockpredict.models.tracing.call import Call, tensors_in

Rule = Callable[[Call], AxisMapping]
WHOLE_TILE = "takes statistics over the whole tile"
RANDOM = "draws random numbers"
_aten = torch.ops.aten
_OVER_A_STACK = {"mean": _aten.mean.dim, "sum": _aten.sum.dim_IntList, "amax": _aten.amax.default}


def elementwise(call: Call) -> AxisMapping:
    """The rule for pointwise operators."""
    tensors = tensors_in(call.arguments)
    if any(t.ndim > own.ndim for t in tensors for own, _ in call.tracked):
        call.kind = None  # broadcasting moves its batch to another dimension
    return _joined(call, tensors)


def _joined(call: Call, tensors: Sequence[Tensor]) -> AxisMapping:
    """Return the mapping of tensors that meet voxel by voxel, lined up from their last dims."""
    ndim = max(tensor.ndim for tensor in tensors)
    constants = [t for t in tensors if not any(t is tracked for tracked, _ in call.tracked)]
    call.constants += _numbers(call)
    axes: list[Axis | None] = []
    unequal, rescaled, broadcast = [], False, False
    for index in range(len(call.mapping.axes)):
        seen = [(t, axis) for t, mapping in call.tracked if (axis := mapping.axes[index])]
        if not seen:
            axes.append(None)
            continue
        dim, *others = {axis.dim - tensor.ndim for tensor, axis in seen}
        # A constant that varies along space, such as a grid of coordinates, may mark position.
        if others or any(c.ndim >= -dim and c.shape[dim] > 1 for c in constants):
            return call.unknown()
        if len({tensor.shape[dim] for tensor, _ in seen}) > 1:
            unequal.append(index)
            broadcast = call.lenient and any(tensor.shape[dim] == 1 for tensor, _ in seen)
        rescaled |= len({axis.stride for _, axis in seen}) > 1
        before, after = (max(axis.border[end] for _, axis in seen) for end in (0, 1))
        first = seen[0][1]
        axes.append(Axis(ndim + dim, first.stride, (before, after), shortfall=first.shortfall))
    mapping = replace(call.mapping, axes=tuple(axes))
    if broadcast:
        return call.not_local("spreads one section over the whole tile", mapping)
    call.require(unequal, "joins feature maps of different sizes")
    return (
        call.not_local("joins feature maps of different scales", mapping) if rescaled else mapping
    )


def _numbers(call: Call) -> list[str]:
    """Return the call's scalar arguments as text, so that NaN equals NaN."""
    return [
        repr(value.item() if isinstance(value, Tensor) else value)
        for value in call.arguments.values()
        if isinstance(value, int | float)
        or (isinstance(value, Tensor) and value.ndim == 0 and not value.is_meta)
        if not any(value is tracked for tracked, _ in call.tracked)
    ]


def batch_norm(call: Call) -> AxisMapping:
    if call.arguments.get("training"):  # as InstanceNorm is, in any mode
        return call.not_local(WHOLE_TILE)
    call.kind = "batch_norm"
    return call.unknown() if len(call.tracked) > 1 or 1 in call.mapping.dims else call.mapping


def layer_norm(call: Call) -> AxisMapping:
    first = call.input.ndim - len(call.arguments["normalized_shape"])
    if any(dim >= first for dim in call.mapping.dims):
        return call.not_local(WHOLE_TILE)
    return call.mapping if len(call.tracked) == 1 else call.unknown()


def along_dims(call: Call) -> AxisMapping:
    """The rule for reductions, softmax and the like: local unless they run along space."""
    if "other" in call.arguments:  # max and min of two tensors
        return elementwise(call)
    call.works_along(dims := call.dims("dim"))
    if dims & call.mapping.dims:
        return call.not_local(WHOLE_TILE)
    if call.output.ndim == call.input.ndim:
        return call.mapping
    is_plain = call.name in _OVER_A_STACK and not call.arguments.get("dtype")
    if call.tracked[0][1].is_stack and dims == {0} and is_plain:
        call.kind, call.unstacks = "other", True
        call.on_parts = _OVER_A_STACK[call.name], call.input, [1]
    return call.moved(lambda _, a: replace(a, dim=a.dim - sum(dim < a.dim for dim in dims)))


def pick(call: Call) -> AxisMapping:
    """The rule for operators that select channels by index."""
    if len(call.tracked) > 1 or call.dims("dim") & call.mapping.dims:
        return call.unknown()
    return along_dims(call)


def reorder(call: Call) -> AxisMapping:
    call.works_along(dims := call.dims("dims"))
    return call.unknown() if dims & call.mapping.dims else call.mapping


def index(call: Call) -> AxisMapping:
    return call.mapping if len(call.tracked) == 1 and _indexes_channels(call) else call.unknown()


def assign_by_index(call: Call) -> AxisMapping:
    """The rule for `y[:, [2, 0]] = number` and `y[mask] = number`."""
    tensor, values = call.arguments["self"], call.arguments["values"]
    mask, *others = call.arguments["indices"]
    is_number = not values.ndim and not values.is_meta and not call.arguments["accumulate"]
    if is_number and not others and (mask.dtype, mask.shape) == (torch.bool, tensor.shape):
        call.on_parts = _aten.masked_fill.Scalar, tensor, mask, values.item()
        return _joined(call, [tensor, mask])
    if not _indexes_channels(call):
        return call.unknown()
    *whole, channels = call.arguments["indices"]
    if is_number and channels is not None and channels.dtype == torch.int64:
        # Unlike the model's own operator, this takes a tensor of any precision.
        call.on_parts = _aten.index_fill.int_Scalar, tensor, len(whole), channels, values.item()
    else:
        call.kind = None
    return _joined(call, [tensor, values])


def _indexes_channels(call: Call) -> bool:
    """Whether a traced tensor has one index, which is a constant list, and not along space."""
    used = [(dim, t) for dim, t in enumerate(call.arguments["indices"]) if t is not None]
    (dim, indices), *others = used
    call.works_along([dim])
    if others or indices.ndim != 1 or any(indices is own for own, _ in call.tracked):
        return False
    return call.arguments["self"] is call.input and dim not in call.mapping.dims


def scatter(call: Call) -> AxisMapping:
    """The rule for a copy of a tensor with some channels replaced, as by `y[:, 0] = values`."""
    tensor, values = call.arguments["self"], call.arguments["src"]
    if len(call.tracked) < 2:
        return call.unknown()
    if values.shape == tensor.shape:
        call.kind, call.on_parts = "crop", (_aten.alias.default, values)
        return call.tracked[1][1]
    call.works_along(dims := call.dims("dim"))
    return call.unknown() if dims & call.mapping.dims else _joined(call, [tensor, values])


def concatenate(call: Call) -> AxisMapping:
    stacks, tensors = call.name == "stack", call.arguments["tensors"]
    dim = call.arguments["dim"] % (call.input.ndim + stacks)
    if not stacks and any(dim in mapping.dims for _, mapping in call.tracked):
        return call.unknown()
    mapping = _joined(call, tensors)
    if not (dim or stacks) or len(call.tracked) < len(tensors):
        call.kind = None
    elif not dim:
        mapping, call.on_parts = replace(mapping, is_stack=True), (_aten.stack.default, tensors, 1)
    elif not stacks and dim == 1 and mapping.is_standard and len({t.dtype for t in tensors}) == 1:
        call.kind = "concatenate" if call.input.ndim == 2 + len(mapping.axes) else "other"
    axes = (a and replace(a, dim=a.dim + (stacks and a.dim >= dim)) for a in mapping.axes)
    return replace(mapping, axes=tuple(axes))


def reshape(call: Call) -> AxisMapping:
    """The rule for views and reshapes.

    An axis is kept if a new dimension has its size, and as many elements in front of it.
    """
    old, new = call.input.shape, call.output.shape
    call.kind = "reshape" if call.output.dtype == call.input.dtype else None
    if unfolded := call.tracked[0][1].unfolded:
        rows, mapping = unfolded
        return mapping if new[:-1] == rows else _folded(call, rows, mapping)
    if call.name == "squeeze" and "dim" not in call.arguments:
        thin = (i for i, axis in enumerate(call.mapping.axes) if axis and old[axis.dim] == 1)
        call.require(thin, "removes an axis of one voxel")
    places, factors, limit = {}, {}, len(new)
    for dim in sorted(call.mapping.dims, reverse=True):
        # It may take in the dimensions of channels behind it, as in a pixel shuffle.
        stop = min((d for d in call.mapping.dims if d > dim), default=len(old))
        front, sizes = math.prod(old[:dim]), [math.prod(old[dim : d + 1]) for d in range(dim, stop)]
        matches = [
            d
            for size in reversed(sizes)
            for d in range(limit)
            if (new[d], math.prod(new[:d])) == (size, front)
        ]
        if not matches and len(old) - 1 not in call.mapping.dims:
            return _folded(call, tuple(old[:-1]), call.mapping)
        if not matches:
            return call.unknown()
        places[dim] = limit = matches[-1]
        factors[limit] = new[limit] // old[dim]
    moved = _rearranged(call, places)
    return spatial_rules.spread_out(call, moved, {d: n for d, n in factors.items() if n > 1})


def _folded(call: Call, rows: tuple[int, ...], mapping: AxisMapping) -> AxisMapping:
    """Return the mapping of a tensor whose axes, but for the channels, became rows of a matrix.

    A linear layer over the channels does that and then undoes it, so the old axis mapping is kept.
    """
    is_same_rows = math.prod(call.output.shape[:-1]) == math.prod(rows)
    return replace(call.unknown(), unfolded=(rows, mapping) if is_same_rows else None)


def permute(call: Call) -> AxisMapping:
    ndim = call.input.ndim
    order = [dim % ndim for dim in call.arguments.get("dims", range(ndim))]
    if call.name == "transpose":
        first, second = call.arguments["dim0"], call.arguments["dim1"]
        order[first], order[second] = order[second], order[first]
    call.kind = None if order and order[0] else "other"
    return _rearranged(call, {old: new for new, old in enumerate(order)})


def expand(call: Call) -> AxisMapping:
    old, new = call.input.shape, call.output.shape
    added = len(new) - len(old)
    if any(old[dim] != new[dim + added] for dim in call.mapping.dims):
        return call.unknown()
    call.kind = None if added else "resize" if call.name == "expand" else "other"
    return _rearranged(call, {dim: dim + added for dim in call.mapping.dims})


def _rearranged(call: Call, places: dict[int, int]) -> AxisMapping:
    return call.moved(lambda _, axis: replace(axis, dim=places[axis.dim]))


def matrix_product(call: Call) -> AxisMapping:
    if len(call.tracked) > 1:
        return call.not_local("is attention")
    tensor, mapping = call.tracked[0]
    *_, left, right = (value for value in call.arguments.values() if isinstance(value, Tensor))
    bias = call.arguments["self"] if call.name == "addmm" else None
    is_shared = right.ndim == 2 and (bias is None or bias.ndim == 1)
    if tensor is not left or not is_shared or 1 in mapping.dims:
        return call.unknown()
    call.flops = 2 * left.numel() * right.shape[-1]
    call.on_parts = _aten.linear.default, left, right.t(), bias
    if call.arguments.get("alpha", 1) != 1 or call.arguments.get("beta", 1) != 1:
        call.kind = None
    return mapping


def _never_local(why: str) -> Rule:
    return lambda call: call.not_local(why)


def _table(*rows: tuple[Rule, str]) -> dict[str, Rule]:
    return {name: rule for rule, names in rows for name in names.split()}


RULES = _table(
    (spatial_rules.convolution, "convolution _convolution"),
    (
        spatial_rules.pooling,
        "max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices "
        "avg_pool2d avg_pool3d",
    ),
    (
        spatial_rules.interpolation,
        "upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d "
        "_upsample_nearest_exact3d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d",
    ),
    (spatial_rules.pixel_shuffle, "pixel_shuffle"),
    (spatial_rules.pixel_unshuffle, "pixel_unshuffle"),
    (
        spatial_rules.padding,
        "constant_pad_nd reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d",
    ),
    (spatial_rules.slicing, "slice slice_copy"),
    (
        elementwise,
        "_to_copy clone detach alias _prelu_kernel leaky_relu elu celu gelu hardtanh hardswish "
        "hardsigmoid softplus mish silu threshold log_sigmoid_forward zeros_like ones_like "
        "full_like copy fill zero masked_fill",
    ),
    (
        batch_norm,
        "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
        "_batch_norm_no_update",
    ),
    (layer_norm, "native_layer_norm"),
    (
        along_dims,
        "mean sum prod amax amin max min argmax argmin var std var_mean std_mean logsumexp "
        "linalg_vector_norm norm median any all cumsum _softmax _log_softmax",
    ),
    (pick, "select split split_with_sizes unbind index_select glu"),
    (reorder, "flip roll"),
    (index, "index"),
    (assign_by_index, "index_put"),
    (scatter, "slice_scatter select_scatter"),
    (concatenate, "cat stack"),
    (reshape, "view _unsafe_view _reshape_alias squeeze unsqueeze"),
    (permute, "permute transpose"),
    (expand, "expand repeat"),
    (matrix_product, "bmm baddbmm mm addmm"),
    (_never_local(WHOLE_TILE), "native_group_norm"),
    (
        _never_local("pools over the whole tile"),
        "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d",
    ),
    (
        _never_local("is attention"),
        "_scaled_dot_product_flash_attention_for_cpu _native_multi_head_attention "
        "_transformer_encoder_layer_fwd",
    ),
)


def rule_for(operator: Any, name: str) -> Rule:
    reshapes_in_place = torch.Tag.inplace_view in operator.tags and name != "detach"
    if reshapes_in_place or any(argument.is_out for argument in operator._schema.arguments):
        return Call.unknown
    if name in RULES:
        return RULES[name]
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return _never_local(RANDOM)
    return elementwise if torch.Tag.pointwise in operator.tags else Call.unknown
