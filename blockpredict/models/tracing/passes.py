"""Traced passes of one model at shapes of the caller's choice."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from blockpredict.config.user_code import ExitCalledError, exit_as_error
from blockpredict.errors import ModelError, RefusedError, describe
from blockpredict.geometry.cost import Cost, Term, fullest
from blockpredict.models.loaded import LoadedModel
from blockpredict.models.results import select_result
from blockpredict.models.tracing.aliases import Change
from blockpredict.models.tracing.axis_mapping import Axis
from blockpredict.models.tracing.child import Announce
from blockpredict.models.tracing.errors import PassError, RankError, UnknownOperatorError
from blockpredict.models.tracing.graph import Graph, Node
from blockpredict.models.tracing.tracer import Tracer

Shape = tuple[int, ...]
# torch's messages when a model asks a meta tensor for its values.
_NEEDS_VALUES = ("meta tensor", "meta device", "on meta", "device meta", "'Meta' backend")
_WRONG_RANK = re.compile(
    r"[Ee]xpected \d(D|-dimensional)( \(unbatched\))?( or \dD( \(batched\))?)? input"
    r"|values to unpack|Dimension out of range|too many indices"
    r"|number of dimensions in the tensor input|same number of spatial dimensions"
)


@dataclass(frozen=True)
class Pass:
    """What one traced pass found at one input shape, or the error that ended it."""

    shape: Shape
    operators: int  # how far it got
    steps: Shape
    error: Exception | None = None
    output_shape: Shape = ()
    channels: Shape = ()  # of each output
    axes: tuple[Axis | None, ...] = ()
    constants: tuple[tuple[str, object], ...] = ()
    margins: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    factors: tuple[float, ...] = ()
    reach: Shape = ()
    not_local: str | None = None
    unknown: str | None = None
    cost: Callable[[], Cost] = Cost  # which takes a while, and is needed of one pass only
    graph: Graph | None = None
    why_no_sweep: str | None = None


class Tracing:
    """Runs traced and real passes of one model, and caches the traced ones by shape.

    `selects` maps each output's config key to its `select`. A shape that is below `least` along
    any axis is not tried.
    """

    def __init__(
        self,
        model: LoadedModel,
        ndim: int,
        channels: Sequence[int],
        selects: Mapping[str, int | str | None],
        announce: Announce = lambda _: None,
        least: Shape = (),
    ) -> None:
        self._announce, self._least = announce, least
        self.ndim, self._model, self._channels, self._selects = ndim, model, channels, selects
        self._layers = {id(m): name for net in model.members for name, m in net.named_modules()}
        self._inputs: dict[Shape, list[Node]] = {}  # which the graphs of all members share
        self._passes: dict[tuple[Shape, bool], Pass] = {}
        self.lenient = False
        self.needs_values: str | None = None  # the operator that makes real passes necessary
        self.reads_earlier_pass: str | None = None  # the layer that reads an earlier tensor
        self.uncertain_change: Change | None = None

    def trace(self, shape: Sequence[int], lenient: bool = False) -> Pass:
        """Return the cached pass at a shape. A `lenient` pass allows dropped remainders."""
        key = tuple(shape), lenient or self.lenient
        if key not in self._passes:
            self._passes[key] = self.trace_pass(*key)
        return self._passes[key]

    def use_values(self, operator: str) -> None:
        """Trace with noise instead of meta tensors from now on, because of this operator."""
        self.needs_values = operator
        self._passes.clear()

    def noise(self, shape: Sequence[int]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        batch = self._model.batch_size or 1
        sizes = [(batch, channels, *shape) for channels in self._channels]
        return [torch.rand(size, generator=generator) / 2 + 0.25 for size in sizes]

    def compute(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run a real pass. Return the channels of all outputs, shaped (channel, [z,] y, x)."""
        self._announce(tuple(inputs[0].shape[2:]))
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"), exit_as_error():
                result = self._model.members[0](*(x.clone() for x in inputs))
        except ExitCalledError as error:
            raise _exited(error, inputs[0].shape[2:]) from error
        except Exception as error:
            raise PassError from error
        results = self._selected(result)
        return torch.cat([r.reshape(-1, *r.shape[-self.ndim :]).float() for r in results])

    def trace_pass(self, shape: Shape, lenient: bool, member: int = 0) -> Pass:
        """Trace one pass of a member of the ensemble, without the cache."""
        if any(n < least for n, least in zip(shape, self._least, strict=False)):
            return Pass(shape, 0, (1,) * self.ndim, ValueError("it is below model.input_shape"))
        self._announce(shape)
        tracer = Tracer(shape, self._layers, lenient)
        batch, model = self._model.batch_size or 1, self._model.members[member]
        dims, strides = (2, 3, 4) if self.ndim == 3 else (0, 2, 3), (Fraction(1),) * 3
        nodes = self._inputs.setdefault(
            shape,
            [
                Node("input", (batch, c, *shape), torch.float32, dims, strides)
                for c in self._channels
            ],
        )
        if self.needs_values:
            inputs, forward = self.noise(shape), model.__call__
        else:
            inputs = [torch.empty(batch, c, *shape, device="meta") for c in self._channels]
            forward = self._model.shape_proxy or model.__call__
        try:
            quietly = warnings.catch_warnings(action="ignore")
            with torch.no_grad(), quietly, exit_as_error(), tracer.following():
                result = forward(*map(tracer.watch, inputs, nodes))
        except ExitCalledError as end:
            raise _exited(end, shape) from end
        except Exception as raised:
            error = tracer.error or raised
            if isinstance(error, RankError | UnknownOperatorError | RefusedError):
                raise error from None
            if _WRONG_RANK.search(str(error)):
                raise RankError(describe(error)) from None
            if not self.needs_values and any(text in str(error) for text in _NEEDS_VALUES):
                raise UnknownOperatorError("code that reads the input's values") from error
            return Pass(shape, tracer.operators, tuple(tracer.steps), error.with_traceback(None))
        finally:
            self.reads_earlier_pass = self.reads_earlier_pass or tracer.reads_earlier_pass
        return self._summary(tracer, self._selected(result), batch)

    def _selected(self, result: Any) -> list[Tensor]:
        return [select_result(result, select, key) for key, select in self._selects.items()]

    def _summary(self, tracer: Tracer, results: list[Tensor], batch: int) -> Pass:
        ndim, shapes = self.ndim, [list(result.shape) for result in results]
        values = [tracer.value_of(result) for result in results]
        mappings = [value.mapping if value else None for value in values]
        self.uncertain_change = self.uncertain_change or tracer.uncertain_change
        unknown = self.needs_values or tracer.untraced_write
        unknown = unknown or next((t.unknown for t in mappings if t and t.unknown), None)
        if None in mappings:
            unknown = unknown or "a result that seems not to depend on the input"
        found = [(r, t) for r, t in zip(results, mappings, strict=True) if t]
        misplaced = not unknown and any(
            axis and axis.dim != result.ndim - ndim + index and result.shape[axis.dim] > 1
            for result, mapping in found
            for index, axis in enumerate(mapping.axes)
        )
        pooled = any(r.ndim <= ndim and t.not_local and not t.dims for r, t in found)
        if misplaced or pooled or any(len(shape) < ndim for shape in shapes):
            raise ModelError(
                f"For an input of spatial shape {list(tracer.shape)} the model returns shape "
                f"{shapes[0]}. It must return (batch, channel, {', '.join('zyx'[-ndim:])}), "
                "with a value for each voxel: wrap it in a module that does."
            )
        if len({tuple(shape[-ndim:]) for shape in shapes}) > 1:
            raise ModelError(
                f"The selected results differ in spatial shape: {shapes}. The outputs of one run "
                "share a grid, so give each of these a run of its own."
            )
        axes = [_widest([mapping.axes[i] for _, mapping in found]) for i in range(ndim)]
        inputs, outputs = self._inputs[tracer.shape], [value.node for value in values if value]
        problem = next((node.problem for node in outputs if node.problem), tracer.hidden)
        return Pass(
            tracer.shape,
            tracer.operators,
            tuple(tracer.steps),
            output_shape=tuple(shapes[0][-ndim:]),
            channels=tuple(max(1, math.prod(shape[:-ndim]) // batch) for shape in shapes),
            axes=tuple(axes),
            constants=tuple(tracer.constants),
            margins=tracer.margins,
            factors=tuple(tracer.factors),
            reach=tuple(tracer.reach),
            not_local=next((mapping.not_local for _, mapping in found if mapping.not_local), None),
            unknown=unknown,
            cost=Cost if unknown and not tracer.operators else lambda: _cost(tracer, batch),
            graph=Graph([*inputs, *tracer.nodes], inputs, [outputs]),
            why_no_sweep=f"tracing has no rule for {unknown}" if unknown else problem,
        )


def _exited(error: ExitCalledError, shape: Sequence[int]) -> ModelError:
    return ModelError(
        f"The model fails on an input of shape {list(shape)}: {error}.\n"
        "Remove that call. To reject a shape, raise an exception."
    )


def _widest(axes: list[Axis | None]) -> Axis | None:
    """Merge one axis of several outputs, with the widest border. Return None if scales differ."""
    known = [axis for axis in axes if axis]
    if len(known) < len(axes) or len({axis.stride for axis in known}) != 1:
        return None
    before, after = (max(axis.border[end] for axis in known) for end in (0, 1))
    return Axis(0, known[0].stride, (before, after))


def _cost(tracer: Tracer, batch: int) -> Cost:
    @functools.cache
    def term(amount: float, shrink: tuple[float, ...]) -> Term:
        return Term.model_validate({"per_voxel": amount, "shrink": (0, *shrink)[-3:]})

    fed = Term(per_voxel=2)  # the input, as read and as fed
    live_sets = [
        (fed, *(term(n / batch, shrink) for n, shrink in live)) for live in tracer.live_sets or [()]
    ]
    work = tuple(term(flops, shrink) for shrink, flops in tracer.work.items())
    return Cost(
        work=work or (Term(per_voxel=max(1, tracer.operators)),),
        peaks=fullest(live_sets),
        tensors=tuple(largest for (largest,) in fullest([live[-1:] for live in live_sets])),
    )
