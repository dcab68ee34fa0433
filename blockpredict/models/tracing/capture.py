"""Capturing a model's graph from one traced pass, so that it can be computed in parts.

Tracing has shown that a local model's crops, pads and windows are the same at every size that it
accepts, so one graph serves for them all.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from blockpredict.config.user_code import exit_as_error
from blockpredict.errors import describe
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.results import select_result
from blockpredict.models.tracing import rules, spatial_rules
from blockpredict.models.tracing.axis_mapping import Axis, AxisMapping, Window, upsampled
from blockpredict.models.tracing.call import Call
from blockpredict.models.tracing.graph import Graph, Node, ReceptiveField
from blockpredict.models.tracing.state import Snapshot
from blockpredict.models.tracing.tracer import Tracer

_VALUE = "_blockpredict_value"
# At the smallest size, feature maps are one voxel long, which hides how they were made.
_STEPS_ABOVE_SMALLEST = 3


class CaptureError(Exception):
    """Raised for a model that can't be computed in parts. The message says why, for the user."""


def capture(
    model: LoadedModel,
    info: ModelInfo,
    channels: Sequence[int],
    selects: Sequence[int | str | None],
) -> Graph:
    """Return the graph of a local model whose weights are on the CPU."""
    if "sweep" not in model.abilities:
        raise CaptureError(f"the layers of this model ({model.kind}) can't be run one by one")
    if info.measured:
        raise CaptureError(f"tracing has no rule for {info.measured}")
    if info.needs_plain_layout:
        raise CaptureError("it changes a tensor in place that may or may not be a copy")
    axes = info.axes[-info.ndim :]
    shape = [min(a.min_size + _STEPS_ABOVE_SMALLEST * a.size_step, a.largest_size) for a in axes]
    dims = (2, 3, 4) if info.ndim == 3 else (0, 2, 3)
    inputs = [
        Node(
            "input", (model.batch_size or 1, count, *shape), torch.float32, dims, (Fraction(1),) * 3
        )
        for count in channels
    ]
    nodes, outputs = list(inputs), []
    for member in model.members:
        recorder = _Recorder(shape, {id(layer): name for name, layer in member.named_modules()})
        outputs.append(recorder.trace_pass(member, inputs, selects))
        nodes += recorder.nodes
    used = {node for own in outputs for node in own}
    planned = [axis.output_size(n) for axis, n in zip(axes, shape, strict=True)]
    for node in reversed(nodes):
        used.update(node.inputs if node in used else ())
    nodes = [node for node in nodes if node in used]
    if problem := next((node.problem for node in nodes if node.problem), None):
        raise CaptureError(problem)
    if any(list(node.shape[-info.ndim :]) != planned for own in outputs for node in own):
        raise CaptureError("the members of the ensemble differ in geometry")
    return Graph(nodes, inputs, outputs)


@dataclass(frozen=True)
class _Value:
    """What a traced tensor holds."""

    node: Node
    writers: list[Node]  # the operators that wrote to its memory. Views share this list.
    written: int  # how many of them `node` takes into account


class _Recorder(Tracer):
    """A tracer that makes a node for each tensor that depends on the input."""

    def __init__(self, shape: Sequence[int], layers: Mapping[int, str]) -> None:
        super().__init__(shape, layers, lenient=False)
        self.nodes: list[Node] = []
        self._last: tuple[Call, AxisMapping] | None = None
        self._constants: set[int] = set()  # the memory of those that the nodes refer to

    def trace_pass(
        self, member: torch.nn.Module, inputs: Sequence[Node], selects: Sequence[int | str | None]
    ) -> list[Node]:
        """Trace the model, and return the node of each selected result."""
        tensors = [self.watch(torch.empty(node.shape, device="meta")) for node in inputs]
        for tensor, node in zip(tensors, inputs, strict=True):
            setattr(tensor, _VALUE, _Value(node, [], 0))
        as_loaded = Snapshot(member)
        try:
            quietly = warnings.catch_warnings(action="ignore")
            with torch.no_grad(), quietly, exit_as_error(), self.following():
                result = member(*tensors)
            outputs = [self._node_of(select_result(result, select)) for select in selects]
        except Exception as error:
            raise CaptureError(f"tracing it failed: {describe(self.error or error)}") from error
        finally:
            as_loaded.restore()  # it may have kept a tensor that has no values
        if self.hidden:
            raise CaptureError(self.hidden)
        if self.wrote_through_view:
            raise CaptureError(f"a sweep has no rule for {self.wrote_through_view}")
        return outputs

    def assign_data(self, tensor: Tensor, source: Tensor) -> None:
        if _address(tensor) != _address(source):  # `Module.to` assigns each weight to itself
            self._note_change(tensor)
        super().assign_data(tensor, source)

    def _note_change(self, tensor: Tensor) -> None:
        if _address(tensor) in self._constants:
            self.hidden = "it changes a weight or a constant after using it"

    def _record(self, call: Call, mapping: AxisMapping, owns_memory: bool) -> None:
        self._last = call, mapping

    def _follow(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._last = None
        if operator._schema.is_mutable:
            tree_map_only(Tensor, self._note_change, kwargs.get("out", args[:1]))
        result = super()._follow(operator, args, kwargs)
        if self._last:
            self._add(operator, args, kwargs, *self._last)
        return result

    def _add(self, operator: Any, args: Any, kwargs: Any, call: Call, mapping: AxisMapping) -> None:
        nodes = {id(tensor): self._node_of(tensor) for tensor, _ in call.tracked}
        args, kwargs, named = tree_map_only(
            Tensor, lambda tensor: nodes.get(id(tensor), tensor), (args, kwargs, call.arguments)
        )
        constants = (leaf for leaf in tree_leaves(named) if isinstance(leaf, Tensor))
        self._constants.update(filter(None, map(_address, constants)))
        in_place = operator._schema.is_mutable
        source = getattr(call.input, _VALUE, None) if call.tracked else None
        axes = [axis or Axis(0) for axis in mapping.axes]
        outputs = [leaf for leaf in tree_leaves(call.result) if isinstance(leaf, Tensor)]
        for index, output in enumerate(outputs):
            node = Node(
                "other",
                tuple(output.shape),
                output.dtype,
                dims=(0, *(axis.dim for axis in axes))[-3:],
                strides=(Fraction(1), *(axis.stride for axis in axes))[-3:],
                inputs=[nodes[id(tensor)] for tensor, _ in call.tracked],
                operator=operator,
                args=args,
                kwargs={name: value for name, value in kwargs.items() if name != "device"},
                named=named,
                result=index,
            )
            if not _describe(node, call, mapping):
                node.problem = f"a sweep has no rule for {call.where()}"
            self.nodes.append(node)
            writers = source.writers if source and (in_place or operator.is_view) else []
            writers += [node] * in_place
            setattr(output, _VALUE, _Value(node, writers, len(writers)))

    def _node_of(self, tensor: Tensor) -> Node:
        value: _Value | None = getattr(tensor, _VALUE, None)
        if value and value.written == len(value.writers):
            return value.node
        why = "is changed in place through a view" if value else "torch does not show the source of"
        node = Node("other", tuple(tensor.shape), tensor.dtype, (), ())
        node.problem = f"the model has a tensor that {why}"
        self.nodes.append(node)
        return node


def _address(tensor: Tensor) -> int:
    """Return where a tensor and its views are in memory, or 0 if it has no plain values."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _describe(node: Node, call: Call, mapping: AxisMapping) -> bool:
    """Set a node's kind and receptive fields. Return False if it can't be computed in parts."""
    if mapping.unknown or mapping.not_local or None in mapping.axes or 0 in mapping.dims:
        return False
    if any(source.problem for source in node.inputs) or len(node.shape) <= max(node.dims):
        return False
    first = node.inputs[0]
    if node.shape[0] != first.shape[0] or len({len(source.shape) for source in node.inputs}) > 1:
        return False
    describe_node = _DESCRIPTIONS.get(rules.rule_for(node.operator, call.name))
    return bool(describe_node and describe_node(node, call))


def _set_receptive_fields(node: Node, receptive_fields: Sequence[ReceptiveField]) -> bool:
    """Set the receptive fields of an operator that works on the last dimensions."""
    node.receptive_fields = (ReceptiveField(), *receptive_fields)[-3:]
    standard = node.is_standard and node.inputs[0].is_standard
    return standard and len(receptive_fields) == len(node.shape) - 2 and node.result == 0


def _windows(call: Call) -> list[Window]:
    return [constant for constant in call.constants if isinstance(constant, Window)]


def _convolution(node: Node, call: Call) -> bool:
    node.kind, windows = "convolution", _windows(call)
    node.flops_per_voxel = call.flops / math.prod(node.shape[2:])
    if not call.arguments["transposed"]:
        return _set_receptive_fields(node, [ReceptiveField(window) for window in windows])
    # Where the stride is longer than the kernel, the gaps hold the bias.
    windows = [replace(window, extent=max(window.extent, window.stride)) for window in windows]
    return _set_receptive_fields(node, [ReceptiveField(window, spreads=True) for window in windows])


def _pooling(node: Node, call: Call) -> bool:
    return _set_receptive_fields(
        node, [ReceptiveField(w, pads_itself=True, least=w.extent) for w in _windows(call)]
    )


def _interpolation(node: Node, call: Call) -> bool:
    node.kind, receptive_fields, taps = "resize", [], spatial_rules.taps_of(call)
    for old, new in zip(call.input.shape[2:], node.shape[2:], strict=True):
        if max(old, new) % min(old, new):
            return False
        if new >= old:
            margin = upsampled(Axis(0), new // old, taps if new > old else 1).halo[0]
            window = Window(new // old + 2 * margin, new // old, margin)
        else:
            margin = old // new * (taps // 4)  # whole strides, so that the factor stays the same
            window = Window(old // new + 2 * margin, old // new, margin)
        receptive_fields.append(ReceptiveField(window, spreads=new >= old, pads_itself=True))
    return _set_receptive_fields(node, receptive_fields)


def _padding(node: Node, call: Call) -> bool:
    amounts = list(call.arguments.get("pad") or call.arguments["padding"])
    count = 2 * (len(node.shape) - 2)
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    pairs = (pairs + [(0, 0)] * count)[: count // 2][::-1]
    if call.name == "constant_pad_nd":
        node.kind, node.fill = "pad", call.arguments["value"]
        receptive_fields = [ReceptiveField(Window(1, 1, before)) for before, _ in pairs]
        return not any(amounts[count:]) and _set_receptive_fields(node, receptive_fields)
    reflects = "reflection" in call.name
    receptive_fields = [
        ReceptiveField(Window(1, 1, pair[0]), pads_itself=True, least=1 + reflects * max(pair))
        for pair in pairs
    ]
    return min(amounts) >= 0 and _set_receptive_fields(node, receptive_fields)


def _slicing(node: Node, call: Call) -> bool:
    (dim,), arguments = call.dims("dim"), call.arguments
    if node.shape == node.inputs[0].shape:
        node.kind = "crop"
    elif dim and dim in node.dims:
        kept = range(call.input.shape[dim])[arguments["start"] : arguments["end"]]
        receptive_field = ReceptiveField(Window(1, arguments["step"], -kept.start))
        node.receptive_fields = tuple(
            receptive_field if own == dim else ReceptiveField() for own in node.dims
        )
        node.kind = "crop" if arguments["step"] == 1 else "other"
        node.args, node.kwargs = (node.inputs[0], dim, None, None, arguments["step"]), {}
    return node.kind == "crop" or dim > 0


def _rearrangement(node: Node, call: Call) -> bool:
    """Describe an operator that moves values between the channels and space."""
    receptive_fields = []
    for old, new in zip(node.inputs[0].strides, node.strides, strict=True):
        factor = int(max(old / new, new / old))
        receptive_fields.append(ReceptiveField(Window(factor, factor), spreads=new < old))
    node.receptive_fields = tuple(receptive_fields)
    node.kind = "other" if "shuffle" in call.name else "reshape"
    return node.dtype == node.inputs[0].dtype


def _expand(node: Node, call: Call) -> bool:
    node.kind = "resize" if call.name == "expand" else "other"
    return len(node.shape) == call.input.ndim


def _permute(node: Node, call: Call) -> bool:
    if call.name == "transpose":
        return 0 not in call.dims("dim0") | call.dims("dim1")
    return bool(call.arguments["dims"][0] % len(node.shape) == 0)


def _batch_norm(node: Node, call: Call) -> bool:
    node.kind = "batch_norm"
    return node.result == 0


def _concatenate(node: Node, call: Call) -> bool:
    joins_channels = call.name == "cat" and call.dims("dim") == {1} and node.is_standard
    if joins_channels and all(source.dtype == node.dtype for source in node.inputs):
        node.kind = "concatenate"
    return len(node.inputs) == len(call.arguments["tensors"]) and _within_voxels(node, call)


def _within_voxels(node: Node, call: Call) -> bool:
    return "dim" not in call.arguments or 0 not in call.dims("dim")


# By tracing's rule, which has already found where the axes go and that the operator is local.
_DESCRIPTIONS: dict[rules.Rule, Callable[[Node, Call], bool]] = {
    spatial_rules.convolution: _convolution,
    spatial_rules.pooling: _pooling,
    spatial_rules.interpolation: _interpolation,
    spatial_rules.padding: _padding,
    spatial_rules.slicing: _slicing,
    spatial_rules.pixel_shuffle: _rearrangement,
    spatial_rules.pixel_unshuffle: _rearrangement,
    rules.reshape: _rearrangement,
    rules.expand: _expand,
    rules.permute: _permute,
    rules.batch_norm: _batch_norm,
    rules.concatenate: _concatenate,
    rules.elementwise: _within_voxels,
    rules.layer_norm: _within_voxels,
    rules.along_dims: _within_voxels,
    rules.pick: _within_voxels,
}
