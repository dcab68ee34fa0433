"""`model.statistics: fixed`: a net whose norms use one mean and variance, and not each tile's.

Norms are found as they are called, so modules, functions and exported operators are all alike.
They are told apart by their place in a pass, so a module that is called twice is two norms.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from blockpredict.errors import StopRunError
from blockpredict.models.loaded import LoadedModel

_KEY = "norm{}"
_aten = torch.ops.aten

# The arguments of each norm, in their order. It uses its input's statistics unless `own` is false.
_INSTANCE, _BATCH = "input _ _ weight bias own _ eps", "input weight bias _ _ own _ eps"
_GROUP = "input num_groups weight bias eps"
_ARGUMENTS: dict[object, str] = {
    functional.instance_norm: _INSTANCE,
    functional.batch_norm: _INSTANCE,
    functional.group_norm: _GROUP,
    torch.instance_norm: _BATCH,
    torch.batch_norm: _BATCH,
    torch.group_norm: _GROUP,
    _aten.instance_norm.default: _BATCH,
    _aten.batch_norm.default: _BATCH,
    _aten.group_norm.default: _GROUP,
}
# These also return the statistics. Only a decomposed export has them, and it reads none.
_WITH_STATISTICS: dict[object, str] = {
    _aten._native_batch_norm_legit.no_stats: "input weight bias own _ eps",
    _aten.native_group_norm.default: "input weight bias _ _ _ num_groups eps",
}
_SCRIPTED = ("instance_norm", "group_norm")


@dataclass(frozen=True)
class _Norm:
    """One call of a norm."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    groups: int

    def moments(self) -> Tensor:
        """Return the mean and the variance that it uses for each channel, as (2, channel)."""
        grouped = self.input.float().reshape(len(self.input), self.groups, -1)
        variance, mean = torch.var_mean(grouped, (0, 2), correction=0)
        return torch.stack([mean, variance]).repeat_interleave(self.channels // self.groups, 1)

    def applied(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Return its result with these statistics. A sweep folds this into a convolution."""
        weight, bias = (None if t is None else t.float() for t in (self.weight, self.bias))
        return functional.batch_norm(self.input, mean, variance, weight, bias, eps=self.eps)

    @property
    def channels(self) -> int:
        return self.input.shape[1]


class _Replacing(TorchFunctionMode):
    """Hands each norm of one pass, with its number, to a function that computes it instead."""

    def __init__(self, compute: Callable[[int, _Norm], Tensor]) -> None:
        super().__init__()
        self._compute, self.count = compute, 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if names := _ARGUMENTS.get(func) or _WITH_STATISTICS.get(func):
            given = dict(zip(names.split(), args, strict=False)) | kwargs
            if given.get("own", given.get("use_input_stats", given.get("training", True))):
                x, eps = given["input"], given.get("eps", 1e-5)
                groups = given.get("num_groups", x.shape[1])
                self.count += 1
                norm = _Norm(x, given.get("weight"), given.get("bias"), eps, groups)
                result = self._compute(self.count - 1, norm)
                return (result, None, None) if func in _WITH_STATISTICS else result
        return func(*args, **kwargs)


class FixedNorms(torch.nn.Module):
    """Runs a net with fixed statistics. Until `fix` they are neutral, which will do for tracing."""

    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net
        # Only holders, of a class whose buffers stay in float32 when a net is cast.
        self.fixed = torch.nn.ModuleList()
        for layer in net.modules():
            if hasattr(type(layer), "editable_graph"):  # of a TorchScript file
                _call_norms_from_python(layer.editable_graph)

    def forward(self, *inputs: Tensor) -> Any:
        with _Replacing(self._normalised):
            return self.net(*inputs)

    def has_norms(self, inputs: Sequence[Tensor]) -> bool:
        """Whether a pass reaches a norm. It ends there, and one that fails has reached none."""

        def stop(*_: object) -> Tensor:
            raise StopIteration

        with torch.no_grad(), contextlib.suppress(Exception), (mode := _Replacing(stop)):
            self.net(*inputs)
        return mode.count > 0

    def measure(self, tiles: Iterable[Sequence[Tensor]]) -> dict[str, NDArray[Any]]:
        """Run the net as it was trained, and average the statistics of each norm over the tiles."""
        passes: list[list[Tensor]] = []

        def recorded(_: int, norm: _Norm) -> Tensor:
            passes[-1].append(moments := norm.moments())
            return norm.applied(*moments)

        for inputs in tiles:
            passes.append([])
            with _Replacing(recorded):
                self.net(*inputs)
        if len({tuple(moments.shape for moments in each) for each in passes}) > 1:
            raise _unlike_passes()
        means = (torch.stack(each).cpu().double().mean(0) for each in zip(*passes, strict=True))
        return {_KEY.format(n): each.numpy().astype(np.float32) for n, each in enumerate(means)}

    def fix(self, measured: Mapping[str, NDArray[Any]]) -> None:
        """Take the statistics that `measure` has returned. They start on the CPU."""
        self.fixed = torch.nn.ModuleList()
        for key in itertools.takewhile(measured.__contains__, map(_KEY.format, itertools.count())):
            holder = torch.nn.BatchNorm1d(measured[key].shape[1], affine=False).eval()
            holder.running_mean, holder.running_var = map(torch.tensor, measured[key])
            self.fixed.append(holder)

    def _normalised(self, number: int, norm: _Norm) -> Tensor:
        if not self.fixed:
            zeros = norm.input.new_zeros(norm.channels, dtype=torch.float32)
            return norm.applied(zeros, zeros + 1)
        if number >= len(self.fixed):
            raise _unlike_passes()
        holder: Any = self.fixed[number]
        mean, variance = holder.running_mean, holder.running_var
        # A decomposed InstanceNorm has the channels of all samples in a row.
        if (samples := norm.channels // len(mean)) > 1:
            mean, variance = mean.repeat(samples), variance.repeat(samples)
        return norm.applied(mean, variance)


def with_fixed_norms(model: LoadedModel) -> LoadedModel:
    """Return the model with `FixedNorms` as members. It needs none of its recipe's windows."""
    return replace(
        model,
        members=tuple(FixedNorms(member).eval() for member in model.members),
        recipe=replace(model.recipe, overlap=None),
    )


def as_trained(model: LoadedModel) -> LoadedModel:
    """Return the model with members that use each tile's statistics, if they did at first."""
    members = (each.net if isinstance(each, FixedNorms) else each for each in model.members)
    return replace(model, members=tuple(members))


def _call_norms_from_python(graph: Any) -> None:
    """Make an inlined TorchScript graph call its norms where `_Replacing` sees them."""
    _python_norms()
    for name in _SCRIPTED:
        for node in graph.findAllNodes(f"aten::{name}"):
            call = graph.create(f"blockpredict::{name}", list(node.inputs()))
            call.insertAfter(node).output().setType(node.output().type())
            node.output().replaceAllUsesWith(call.output())
            node.destroy()


@functools.cache
def _python_norms() -> torch.library.Library:
    """Define operators that only call torch's norms. They last as long as the result does."""
    library = torch.library.Library("blockpredict", "FRAGMENT")
    for name in _SCRIPTED:
        library.define(str(getattr(_aten, name).default._schema).removeprefix("aten::"))
        library.impl(name, getattr(torch, name), "CompositeImplicitAutograd")
    return library


def _unlike_passes() -> StopRunError:
    return StopRunError(
        "model.statistics is fixed, but the model calls other norms from tile to tile. "
        "Remove the key."
    )
