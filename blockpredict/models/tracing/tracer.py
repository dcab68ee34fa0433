"""Builds the graph of a forward pass that does no arithmetic, and follows the input's axes."""

import contextlib
import functools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from blockpredict.errors import RefusedError
from blockpredict.geometry.blocks import ceil_div
from blockpredict.models.tracing import aliases, rules
from blockpredict.models.tracing.axis_mapping import Axis, AxisMapping, Window
from blockpredict.models.tracing.call import Call, tensors_in, with_tensors
from blockpredict.models.tracing.errors import RankError, SizeError, UnknownOperatorError
from blockpredict.models.tracing.graph import VOXEL_BY_VOXEL, Node
from blockpredict.models.tracing.python_calls import PythonCalls

_ONE = Fraction(1)
_VALUE = "_blockpredict_value"
_SOURCE = "_blockpredict_source"
# A shape proxy has no modules. It names the layer that it is at in a variable of this name.
_PROXY_LAYER = "proxied_layer"
# These take only the dtype and device of their first argument.
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "empty_like", "new_empty_strided"}
# What puts a changed view back into the tensor that it was taken from, given the same arguments.
_SCATTERS = {
    "select": torch.ops.aten.select_scatter.default,
    **dict.fromkeys(("slice", "alias", "detach"), torch.ops.aten.slice_scatter.default),
}


@dataclass(eq=False)
class Value:
    """What a tensor that depends on the input holds now. In-place operators change it."""

    mapping: AxisMapping
    node: Node
    shape: Sequence[int]
    made_in: object  # the pass
    view: "_View | None" = None


@dataclass
class _View:
    """How a view was taken, so that it and its base can each follow a change to the other."""

    base: Value
    seen: Node  # the base's node that the view's own takes into account
    operator: Any
    args: tuple[Any, ...]  # after the base
    kwargs: dict[str, Any]
    result: int


class Tracer(TorchDispatchMode):
    """Intercepts each operator of one forward pass, applies its rule, and makes it a node.

    The input is on the meta device, unless the model needs real values.
    """

    def __init__(self, shape: Sequence[int], layers: Mapping[int, str], lenient: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shape, self._layers, self._lenient = tuple(shape), layers, lenient
        self.nodes: list[Node] = []
        self._weights: set[int] = set()  # the memory of the constants that the nodes refer to
        self.operators = 0
        self.steps = [1] * len(shape)
        self.constants: list[tuple[str, object]] = []  # (layer, its `Call.constants`)
        self.margins: dict[int, tuple[int, int]] = {}  # cut off each axis by its last crop
        self.factors = [1.0] * len(shape)  # the product of the resizes that were given a factor
        self.reach = [0] * len(shape)  # input voxels that some operator is known to span
        # FLOPs per input voxel, by how much smaller than the input their feature map is.
        self.work: dict[tuple[float, ...], float] = defaultdict(float)
        # The tensors alive after each operator, newest last: values per input voxel, and shrink.
        self.live_sets: list[tuple[tuple[float, tuple[float, ...]], ...]] = []
        self._live: dict[int, tuple[float, tuple[float, ...]]] = {}
        self.untraced_write: str | None = None  # whose effect on other tensors is unknown
        self.uncertain_change: aliases.Change | None = None  # that a later operator reads
        self.hidden: str | None = None  # why the operators may not be all that a real pass does
        self._pass = object()
        self.reads_earlier_pass: str | None = None  # the layer that reads an earlier tensor
        # TorchScript replaces an exception by its own, so keep ours.
        self.error: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # importing it takes seconds

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow the operators and the Python calls inside this context."""
        with PythonCalls(self), self:
            yield

    def watch(self, tensor: Tensor, node: Node) -> Tensor:
        """Mark a tensor as an input of the model."""
        mapping = AxisMapping(tuple(Axis(2 + i) for i in range(len(self.shape))))
        setattr(tensor, _VALUE, Value(mapping, node, tensor.shape, self._pass))
        return tensor

    def value_of(self, tensor: Tensor) -> Value | None:
        """Return what a tensor holds, or None if it does not depend on the input."""
        if change := aliases.memory_of(tensor).change:
            self.uncertain_change = change
            if change.moves_values:
                self.untraced_write = f"{change.where}, in place"
        if tensor.is_meta and not hasattr(tensor, _VALUE):
            lost = AxisMapping((None,) * len(self.shape), unknown="an operator that torch hides")
            node = _unswept(tensor.dtype, "torch hides the source of one of its tensors")
            return Value(lost, node, tensor.shape, self._pass)
        value: Value | None = getattr(tensor, _VALUE, None)
        return value and self._refreshed(value)

    def assign_data(self, tensor: Tensor, source: Tensor) -> None:
        """Do `tensor.data = source`, after which the tensor depends on what the source does."""
        if tensor.is_meta != source.is_meta:
            raise UnknownOperatorError("an assignment to `.data`")
        if _address(tensor) != _address(source):  # `Module.to` assigns each weight to itself
            self._note_write(tensor)
        tensor.data = source
        with torch._C._DisableTorchDispatch():
            is_traced = self.value_of(tensor) or self.value_of(source)
        if tensor is not source and is_traced:
            vars(tensor).clear()
            vars(tensor).update(vars(source), **{_SOURCE: source})

    def as_possible_copy(self, result: Tensor, source: Tensor, is_cast: bool) -> Tensor:
        """Return the result of a call that copies `source` only in some layouts or dtypes."""
        if not (value := getattr(source, _VALUE, None)):
            return result
        if result is source:  # a tensor of its own, to tell which of the two is used
            with torch._C._DisableTorchDispatch():
                result, own = source.detach(), replace(self._refreshed(value), view=None)
            vars(result).update({_VALUE: own, _SOURCE: source})  # which stays in memory
        aliases.record_possible_copy(result, source, is_cast)
        return result

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._follow(operator, args, kwargs or {})
        except (SizeError, RankError, UnknownOperatorError, RefusedError) as error:
            self.error = error
            raise

    def _follow(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run one operator, and attach a value to each of its outputs."""
        name, rule, defaults = _signature(operator)
        tensors, where = tensors_in((args, kwargs)), functools.partial(self._where, name)
        values = {id(t): value for t in tensors if (value := self.value_of(t))}
        tracked = [(t, values[id(t)].mapping) for t in tensors if id(t) in values]
        if any(value.made_in is not self._pass for value in values.values()):
            self.reads_earlier_pass = where()
        if tensors and tensors[0].is_meta and name in _FACTORIES:
            kwargs = {"device": tensors[0].device} | {
                k: v for k, v in kwargs.items() if v is not None
            }
        if str(kwargs.get("device")) == "meta" and (name in _FACTORIES or not tracked):
            kwargs = kwargs | {"device": torch.device("cpu")}  # a constant keeps its values
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        has_rule = rule not in (None, Call.unknown)
        run = functools.partial(_run_operator, operator, args, kwargs, tensors, has_rule, where)
        call = Call(name, arguments, tracked, run, where, self._lenient)
        mapping = rule(call) if tracked and rule else None
        if not tracked and torch.Tag.nondeterministic_seeded in operator.tags:
            mapping = AxisMapping((None,) * len(self.shape), f"{where()} {rules.RANDOM}")
        in_place = operator._schema.is_mutable
        written = tensors_in(kwargs.get("out", args[:1])) if in_place else []
        for tensor in written:
            self._note_write(tensor)
        if not mapping:
            for output in tensors_in(call.result):
                setattr(output, _VALUE, None)
            return call.result
        if in_place and tracked and ("out" in kwargs or args[0] is not call.input):
            self.untraced_write = f"{where()}, in place"  # a constant's views can't be found
        for index, output in enumerate(tensors_in(call.result)):
            node = self._node(call, mapping, (operator, args, kwargs), values, index)
            value = Value(mapping, node, output.shape, self._pass)
            if in_place and id(output) in values:
                moves_values = self._overwrite(values[id(output)], value, where())
                aliases.record_change(output, where(), moves_values)
                continue
            if tracked and operator.is_view:
                base = values[id(call.input)]
                value.view = _View(base, base.node, operator, args[1:], kwargs, index)
                aliases.record_view(output, call.input)
            setattr(output, _VALUE, value)
        self._record(call, mapping, owns_memory=not (operator.is_view or in_place))
        return call.result

    def _node(
        self,
        call: Call,
        mapping: AxisMapping,
        as_called: tuple[Any, Any, dict[str, Any]],
        values: Mapping[int, Value],
        index: int,
    ) -> Node:
        """Add the node for one of a call's outputs."""
        output = tensors_in(call.result)[index]
        shape, inputs = tuple(output.shape), list[Node]()
        if mapping.unfolded:  # a sweep leaves the rows of such a matrix as they were
            rows, mapping = mapping.unfolded
            shape = (*rows, shape[-1])
        if mapping.is_stack:
            shape = (*shape[1::-1], *shape[2:])
        problem = next((v.node.problem for v in values.values() if v.node.problem), None)
        if problem or not _runs_on_parts(call, mapping, shape, index, values):
            return _unswept(output.dtype, problem or f"a sweep has no rule for {call.where()}")

        def in_graph(tensor: Tensor) -> Node | Tensor:
            if id(tensor) not in values:
                self._weights.add(_address(tensor))
                return tensor
            inputs.append(values[id(tensor)].node)
            return inputs[-1]

        operator, *given = (call.on_parts[0], call.on_parts[1:], {}) if call.on_parts else as_called
        args, kwargs = with_tensors(given, in_graph)
        axes = [axis for axis in mapping.axes if axis]
        dims = (0, *(axis.dim for axis in axes))[-3:]
        node = Node(
            call.kind or "other",
            shape,
            output.dtype,
            dims,
            strides=(_ONE, *(axis.stride for axis in axes))[-3:],
            inputs=inputs,
            receptive_fields=tuple(map(call.receptive_fields.get, dims, VOXEL_BY_VOXEL)),
            fill=call.fill,
            operator=operator,
            args=args,
            kwargs={name: value for name, value in kwargs.items() if name != "device"},
            result=index,
            flops_per_voxel=call.flops / math.prod(shape[axis.dim] for axis in axes),
        )
        self.nodes.append(node)
        return node

    def _refreshed(self, value: Value) -> Value:
        """Take a view again if its base has been changed in place."""
        if (view := value.view) and self._refreshed(view.base).node is not view.seen:
            again = self._traced(view.operator, [view.base], view)[view.result]
            value.mapping, value.node, view.seen = again.mapping, again.node, view.base.node
        return value

    def _overwrite(self, old: Value, new: Value, where: str) -> bool:
        """Change a value in place, and with it each tensor that it is a view of.

        Return whether any of them now depends on other input voxels.
        """
        moves = new.mapping.dependence != old.mapping.dependence
        old.mapping, old.node = new.mapping, new.node
        if not (view := old.view):
            return moves
        if scatter := _SCATTERS.get(_signature(view.operator)[0]):
            (base,) = self._traced(scatter, [view.base, old], view)
        else:
            node = _unswept(view.seen.dtype, f"{where} changes a tensor in place through a view")
            base = replace(view.base, node=node)
            if moves or old.mapping.unknown:
                base.mapping = replace(base.mapping, unknown=f"{where}, in place", unfolded=None)
        view.seen = base.node
        return self._overwrite(view.base, base, where) or moves

    def _traced(self, operator: Any, values: Sequence[Value], view: _View) -> list[Value]:
        """Follow an operator that the model did not call itself, with a view's arguments."""
        tensors = [torch.empty(v.shape, dtype=v.node.dtype, device="meta") for v in values]
        for tensor, value in zip(tensors, values, strict=True):
            setattr(tensor, _VALUE, replace(value, view=None))
        result = self._follow(operator, (*tensors, *view.args), view.kwargs)
        return [getattr(output, _VALUE) for output in tensors_in(result)]

    def _note_write(self, tensor: Tensor) -> None:
        if (address := _address(tensor)) and address in self._weights:
            self.hidden = "it changes a weight or a constant after using it"

    def _record(self, call: Call, mapping: AxisMapping, owns_memory: bool) -> None:
        """Add a call to the pass's totals: steps, reach, FLOPs and live memory."""
        self.operators += 1
        if call.constants:
            self.constants.append((call.where(), call.constants))
        self.margins |= call.margins
        self.factors = [own * call.factors.get(i, 1) for i, own in enumerate(self.factors)]
        extents = [c.extent for c in call.constants if isinstance(c, Window)]
        output, covered, shrink = call.output, 1.0, []
        for index, (axis, size) in enumerate(zip(mapping.axes, self.shape, strict=True)):
            stride, border = (axis.stride, max(axis.border)) if axis else (self.steps[index], 0)
            up, down = stride.numerator, stride.denominator  # a Fraction's arithmetic is slow
            extent = output.shape[axis.dim] * up / down if axis else float(size)
            covered *= max(extent, 1)
            shrink.append(size - extent)
            self.steps[index] = math.lcm(self.steps[index], up)
            self.reach[index] = max(self.reach[index], ceil_div(up * max([border, *extents]), down))
        if call.flops:
            self.work[tuple(shrink)] += call.flops / covered
        if owns_memory:
            self._live[self.operators] = output.numel() / covered, tuple(shrink)
            self.live_sets.append(tuple(self._live.values()))
            weakref.finalize(output, self._live.pop, self.operators)

    def _where(self, operator: str) -> str:
        """Name the innermost layer on the call stack, or else the operator.

        The stack is used because hooks do not reach into every kind of model.
        """
        # Not from this frame: its locals would hold it, and with it the callers' tensors.
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name != "trace_pass":
            if _PROXY_LAYER in frame.f_code.co_varnames and _PROXY_LAYER in frame.f_locals:
                return f"layer {frame.f_locals[_PROXY_LAYER]}"
            if "self" in frame.f_code.co_varnames[:1]:
                module = frame.f_locals.get("self")
                if name := self._layers.get(id(module)):
                    return f"layer `{name}` ({type(module).__name__})"
            frame = frame.f_back
        return f"operator `{operator}`"


@functools.cache
def _signature(operator: Any) -> tuple[str, rules.Rule | None, dict[str, Any]]:
    """Return an operator's name, its rule if its result can depend on voxels, and its defaults."""
    schema = operator._schema
    name = schema.name.partition("::")[2].removesuffix("_")
    is_traced = any("Tensor" in str(r.type) for r in schema.returns) and name not in _FACTORIES
    rule = rules.rule_for(operator, name) if is_traced else None
    return name, rule, {argument.name: argument.default_value for argument in schema.arguments}


def _runs_on_parts(
    call: Call, mapping: AxisMapping, shape: Sequence[int], index: int, values: Mapping[int, Value]
) -> bool:
    """Whether an output is local, keeps its axes and its batch, and has a rule for a sweep."""
    if not call.kind or mapping.unknown or mapping.not_local or None in mapping.axes:
        return False
    if index and (call.receptive_fields or call.kind != "other"):  # such as a pool's indices
        return False
    if any(own.is_stack for _, own in call.tracked) and not call.unstacks:
        return False
    has_axes = all(0 < dim < len(shape) and shape[dim] for dim in mapping.dims)
    return has_axes and shape[0] == values[id(call.input)].node.shape[0]


def _unswept(dtype: torch.dtype, why: str) -> Node:
    return Node("other", (), dtype, (), (), problem=why)


def _address(tensor: Tensor) -> int:
    """Return where a tensor and its views are in memory, or 0 if it has no plain values."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _run_operator(
    operator: Any,
    args: Any,
    kwargs: Any,
    tensors: list[Tensor],
    has_rule: bool,
    where: Callable[[], str],
) -> Any:
    """Run an operator. Raise `UnknownOperatorError` if it seems to need real values."""
    try:
        return _shapes_only(operator, args, kwargs, tensors, has_rule)
    except Exception as error:
        needs_values = not has_rule or isinstance(error, NotImplementedError)
        if needs_values and any(tensor.is_meta for tensor in tensors):
            raise UnknownOperatorError(where()) from error
        raise


def _shapes_only(operator: Any, args: Any, kwargs: Any, tensors: list[Tensor], known: bool) -> Any:
    """Run an operator for the shapes of its results.

    Weights stay on the CPU, so the model needs no copy on the meta device.
    """
    meta_tensors = [tensor for tensor in tensors if tensor.is_meta]
    if not meta_tensors or operator.is_view:
        return operator(*args, **kwargs)
    # Meta kernels import sympy, which takes seconds. An empty batch gives the same shapes.
    batch, ndim = meta_tensors[0].shape[:1], meta_tensors[0].ndim
    known = known and "shuffle" not in operator.name()  # these return an empty input as it is
    if known and ndim >= 4 and all((t.shape[:1], t.ndim) == (batch, ndim) for t in meta_tensors):
        result = _on_empty_batch(operator, args, kwargs, batch[0])
        if result is not None:
            return args[0] if operator._schema.is_mutable else result
    meta_args, meta_kwargs = with_tensors((args, kwargs), lambda t: t.to("meta"))
    return operator(*meta_args, **meta_kwargs)


def _on_empty_batch(operator: Any, args: Any, kwargs: Any, batch: int) -> Any:
    """Run an operator on a batch of size 0. Return meta tensors, or None if that fails."""

    def emptied(tensor: Tensor) -> Tensor:
        return torch.empty(0, *tensor.shape[1:], dtype=tensor.dtype) if tensor.is_meta else tensor

    def refilled(tensor: Tensor) -> Tensor:
        return torch.empty(batch, *tensor.shape[1:], dtype=tensor.dtype, device="meta")

    names = _signature(operator)[2]
    dim = {**dict(zip(names, args, strict=False)), **kwargs}.get("dim", 0 if "dim" in names else 1)
    if "device" in kwargs or not isinstance(dim, int) or dim <= 0:
        return None
    args, kwargs = with_tensors((args, kwargs), emptied)
    try:
        result = operator(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError):
        return None
    first = tensors_in(result)[0]
    return with_tensors(result, refilled) if first.shape[:1] == (0,) else None
