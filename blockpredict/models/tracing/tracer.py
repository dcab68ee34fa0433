"""Follows the input's axes through a forward pass that does no arithmetic."""

import contextlib
import functools
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from blockpredict.errors import RefusedError
from blockpredict.models.tracing import aliases, rules
from blockpredict.models.tracing.axis_mapping import Axis, AxisMapping, Window
from blockpredict.models.tracing.call import Call
from blockpredict.models.tracing.errors import RankError, SizeError, UnknownOperatorError
from blockpredict.models.tracing.python_calls import PythonCalls

_MAPPING = "_blockpredict_mapping"
_VIEW_OF = "_blockpredict_view_of"
_SOURCE = "_blockpredict_source"
_PASS = "_blockpredict_pass"
# A shape proxy has no modules. It names the layer that it is at in a variable of this name.
_PROXY_LAYER = "proxied_layer"
# These take only the dtype and device of their first argument.
_FACTORIES = {"new_empty", "new_zeros", "new_ones", "new_full", "empty_like", "new_empty_strided"}


class Tracer(TorchDispatchMode):
    """Intercepts each operator of one forward pass, and applies its rule to the axis mappings.

    The input is on the meta device, unless the model needs real values.
    """

    def __init__(self, shape: Sequence[int], layers: Mapping[int, str], lenient: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shape, self._layers, self._lenient = tuple(shape), layers, lenient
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
        self.wrote_through_view: str | None = None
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

    def watch(self, tensor: Tensor) -> Tensor:
        """Mark a tensor as an input of the model."""
        setattr(tensor, _MAPPING, AxisMapping(tuple(Axis(2 + i) for i in range(len(self.shape)))))
        setattr(tensor, _PASS, self._pass)
        return tensor

    def mapping_of(self, tensor: Tensor) -> AxisMapping | None:
        """Return a tensor's axis mapping, or None if it does not depend on the input."""
        base, mapping, where = getattr(tensor, _VIEW_OF, (None, None, None))
        if mapping and (now := getattr(base, _MAPPING)) and now.dependence != mapping.dependence:
            self.wrote_through_view = f"{where}, whose view is changed in place"
        if change := aliases.memory_of(tensor).change:
            self.uncertain_change = change
            if change.moves_values:
                self.wrote_through_view = f"{change.where}, in place"
        lost = AxisMapping((None,) * len(self.shape), unknown="an operator that torch hides")
        return getattr(tensor, _MAPPING, lost if tensor.is_meta else None)

    def assign_data(self, tensor: Tensor, source: Tensor) -> None:
        """Do `tensor.data = source`, after which the tensor depends on what the source does."""
        if tensor.is_meta != source.is_meta:
            raise UnknownOperatorError("an assignment to `.data`")
        tensor.data = source
        if tensor is not source and (self.mapping_of(tensor) or self.mapping_of(source)):
            vars(tensor).clear()
            vars(tensor).update(vars(source), **{_SOURCE: source})

    def as_possible_copy(self, result: Tensor, source: Tensor, is_cast: bool) -> Tensor:
        """Return the result of a call that copies `source` only in some layouts or dtypes."""
        if not getattr(source, _MAPPING, None):
            return result
        if result is source:  # a tensor of its own, to tell which of the two is used
            with torch._C._DisableTorchDispatch():
                result = source.detach()
            vars(result).update(vars(source), **{_SOURCE: source})  # which stays in memory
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
        """Run one operator, and attach an axis mapping to each of its outputs."""
        schema = operator._schema
        name = schema.name.partition("::")[2].removesuffix("_")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        tracked = [(t, mapping) for t in tensors if (mapping := self.mapping_of(t))]
        if any(getattr(tensor, _PASS, self._pass) is not self._pass for tensor, _ in tracked):
            self.reads_earlier_pass = self._where(name)
        if tensors and tensors[0].is_meta and name in _FACTORIES:
            kwargs = {"device": tensors[0].device} | {
                k: v for k, v in kwargs.items() if v is not None
            }
        if str(kwargs.get("device")) == "meta" and (name in _FACTORIES or not tracked):
            kwargs = kwargs | {"device": torch.device("cpu")}  # a constant keeps its values
        rule = rules.rule_for(operator, name)
        arguments = {a.name: a.default_value for a in schema.arguments}
        arguments.update(zip(list(arguments), args, strict=False), **kwargs)

        where = functools.partial(self._where, name)
        has_rule = rule is not Call.unknown
        run = functools.partial(_run_operator, operator, args, kwargs, tensors, has_rule, where)
        call = Call(name, arguments, tracked, run, where, self._lenient)
        outputs_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        mapping = rule(call) if tracked and outputs_tensors and name not in _FACTORIES else None
        if not tracked and torch.Tag.nondeterministic_seeded in operator.tags:
            mapping = AxisMapping((None,) * len(self.shape), f"{call.where()} {rules.RANDOM}")
        elif mapping and schema.is_mutable:
            if "out" in kwargs or not _changes_only_itself(call, mapping, args[0]):
                # Other views of the same memory have changed too, and can't be found from here.
                self.wrote_through_view = f"{call.where()}, in place"
            if isinstance(target := kwargs.get("out", args[0]), Tensor):
                aliases.record_change(
                    target, where(), mapping.dependence != tracked[0][1].dependence
                )
        outputs = [leaf for leaf in tree_leaves(call.result) if isinstance(leaf, Tensor)]
        for output in outputs:
            setattr(output, _MAPPING, mapping)
            setattr(output, _PASS, self._pass)
            if tracked and operator.is_view and output is not call.input:
                own = (*tracked[0], call.where())
                setattr(output, _VIEW_OF, getattr(call.input, _VIEW_OF, own))
                aliases.record_view(output, call.input)
        if mapping:
            self._record(call, mapping, owns_memory=not (operator.is_view or schema.is_mutable))
        return call.result

    def _record(self, call: Call, mapping: AxisMapping, owns_memory: bool) -> None:
        """Add a call to the pass's totals: steps, reach, FLOPs and live memory."""
        self.operators += 1
        if call.constants:
            self.constants.append((call.where(), call.constants))
        self.margins |= call.margins
        self.factors = [own * call.factors.get(i, 1) for i, own in enumerate(self.factors)]
        extents = [c.extent for c in call.constants if isinstance(c, Window)]
        output, covered, shrink = call.output, Fraction(1), []
        for index, (axis, size) in enumerate(zip(mapping.axes, self.shape, strict=True)):
            extent = output.shape[axis.dim] * axis.stride if axis else Fraction(size)
            covered *= max(extent, Fraction(1))
            shrink.append(float(size - extent))
            if axis:
                self.steps[index] = math.lcm(self.steps[index], axis.stride.numerator)
            stride, halo = (axis.stride, max(axis.halo)) if axis else (self.steps[index], 0)
            self.reach[index] = max(self.reach[index], math.ceil(stride * max([halo, *extents])))
        if call.flops:
            self.work[tuple(shrink)] += call.flops / covered
        if owns_memory:
            self._live[self.operators] = float(output.numel() / covered), tuple(shrink)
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


def _changes_only_itself(call: Call, mapping: AxisMapping, target: Any) -> bool:
    tensor, before = call.tracked[0]
    if tensor is not target or before.is_crop:
        return False
    return not hasattr(tensor, _VIEW_OF) or mapping.dependence == before.dependence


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
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs))
    return operator(*meta_args, **meta_kwargs)


def _on_empty_batch(operator: Any, args: Any, kwargs: Any, batch: int) -> Any:
    """Run an operator on a batch of size 0. Return meta tensors, or None if that fails."""

    def emptied(tensor: Tensor) -> Tensor:
        return torch.empty(0, *tensor.shape[1:], dtype=tensor.dtype) if tensor.is_meta else tensor

    def refilled(tensor: Tensor) -> Tensor:
        return torch.empty(batch, *tensor.shape[1:], dtype=tensor.dtype, device="meta")

    names = [argument.name for argument in operator._schema.arguments]
    dim = {**dict(zip(names, args, strict=False)), **kwargs}.get("dim", 0 if "dim" in names else 1)
    if "device" in kwargs or not isinstance(dim, int) or dim <= 0:
        return None
    args, kwargs = tree_map_only(Tensor, emptied, (args, kwargs))
    try:
        result = operator(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError):
        return None
    first = tree_leaves(result)[0]
    return tree_map_only(Tensor, refilled, result) if first.shape[:1] == (0,) else None
