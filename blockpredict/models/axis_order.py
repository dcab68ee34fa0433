"""`model.axes`: a net that takes its axes in another order, made into one that takes z, y, x."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from blockpredict.errors import ConfigError
from blockpredict.models.loaded import LoadedModel, Original
from blockpredict.models.results import map_tensors

T = TypeVar("T")


class Reordered(torch.nn.Module):
    """Runs a net whose spatial axes are the input's in this `order`."""

    def __init__(self, net: Callable[..., Any], order: Sequence[int]) -> None:
        super().__init__()
        self.net, self._order = net, order
        self._back = [order.index(axis) for axis in range(len(order))]
        self.training = False

    def forward(self, *inputs: Tensor) -> Any:
        result = self.net(*(_permuted(x, self._order).contiguous() for x in inputs))
        return map_tensors(result, lambda tensor: _permuted(tensor, self._back))


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Permute the last axes. A tensor with fewer is no volume."""
    front = tensor.ndim - len(order)
    return tensor.permute(*range(front), *(front + a for a in order)) if front >= 0 else tensor


def with_axes(model: LoadedModel, axes: Sequence[str]) -> LoadedModel:
    """Return a model whose net takes `axes`, with all that its file says turned to z, y, x."""
    given, usual = f"model.axes is [{', '.join(axes)}]", "zyx"[-len(axes) :]
    if model.ndim not in (None, len(axes)):
        raise ConfigError(f"{given}, but the model is {model.ndim}D. Give {model.ndim} axes.")
    if "".join(axes) == usual:
        return replace(model, ndim=len(axes))
    if model.recipe.knows_axes:
        raise ConfigError(f"{given}, but this model ({model.kind}) has its own order. Remove it.")

    def turned(values: tuple[T, ...]) -> tuple[T, ...]:
        return tuple(values[axes.index(n)] for n in usual) if len(values) == len(axes) else values

    reordered = functools.partial(Reordered, order=[usual.index(name) for name in axes])
    recipe, original = model.recipe, model.original
    if own := original:
        original = Original(reordered(own.translation), lambda: with_axes(own.load(), axes))
    return replace(
        model,
        members=tuple(map(reordered, model.members)),
        ndim=len(axes),
        input_shape=model.input_shape and turned(model.input_shape),
        shape_proxy=model.shape_proxy and reordered(model.shape_proxy),
        original=original,
        recipe=replace(
            recipe,
            context=recipe.context and turned(recipe.context),
            voxel_sides=turned(recipe.voxel_sides),
        ),
    )
