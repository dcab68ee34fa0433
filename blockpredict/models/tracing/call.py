"""One operator call, as a rule sees it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from blockpredict.models.tracing.axis_mapping import Axis, AxisMapping
from blockpredict.models.tracing.errors import SizeError
from blockpredict.models.tracing.graph import Kind, ReceptiveField

AxisRule = Callable[[int, Axis], Axis | None]
_SEQUENCES, _PLAIN = (list, tuple), {int, float, bool, type(None)}


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in an operator's arguments or result, in order."""
    tensors: list[Tensor] = []
    with_tensors(value, tensors.append)
    return tensors


def with_tensors(value: Any, replacement: Callable[[Tensor], Any]) -> Any:
    """Return an operator's arguments or result, with each tensor replaced."""
    if isinstance(value, _SEQUENCES):
        items = [v if type(v) in _PLAIN else with_tensors(v, replacement) for v in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: with_tensors(item, replacement) for name, item in value.items()}
    return replacement(value) if isinstance(value, Tensor) else value


@dataclass
class Call:
    """An operator's arguments and result, and what its rule notes besides the axis mapping."""

    name: str  # without overload or trailing underscore
    arguments: dict[str, Any]  # by their names in the operator's schema, defaults included
    tracked: list[tuple[Tensor, AxisMapping]]  # the arguments that depend on the model's input
    run: Callable[[], Any]
    where: Callable[[], str]  # names the layer
    lenient: bool  # mark a wrong size as not local, instead of raising
    # Crops, pads, windows and factors. They must not change with the input's size.
    constants: list[object] = field(default_factory=list)
    margins: dict[int, tuple[int, int]] = field(default_factory=dict)  # cropped off each axis
    factors: dict[int, float] = field(default_factory=dict)  # given, to resize each axis by
    flops: float = 0
    # How a sweep computes a part of the result, as in `Node`. By default, voxel by voxel.
    kind: Kind | None = "other"  # None if it can't
    receptive_fields: dict[int, ReceptiveField] = field(default_factory=dict)  # by output dim
    fill: float = 0
    unstacks: bool = False  # whether it takes a stack as a sweep lays that out
    on_parts: tuple[Any, ...] = ()  # an operator and its arguments, to call in place of this one

    @cached_property
    def result(self) -> Any:
        return self.run()

    @cached_property
    def output(self) -> Tensor:
        return tensors_in(self.result)[0]

    @property
    def input(self) -> Tensor:
        return self.tracked[0][0]

    @cached_property
    def mapping(self) -> AxisMapping:
        """The first tracked argument's axes, with `not_local` and `unknown` from any argument."""
        mappings = [mapping for _, mapping in self.tracked]
        return AxisMapping(
            mappings[0].axes,
            next((mapping.not_local for mapping in mappings if mapping.not_local), None),
            next((mapping.unknown for mapping in mappings if mapping.unknown), None),
        )

    def dims(self, name: str) -> set[int]:
        """Return the dimensions that an argument names: all of them if it is None or empty."""
        value = self.arguments.get(name)
        dims = [value] if isinstance(value, int) else value or range(self.input.ndim)
        return {dim % max(1, self.input.ndim) for dim in dims}

    def works_along(self, dims: Iterable[int]) -> None:
        """Note the dimensions that it mixes or picks from. A sweep needs the batch left alone."""
        if 0 in dims:
            self.kind = None

    def moved(self, rule: AxisRule) -> AxisMapping:
        """Return the axis mapping with `rule` applied to each axis."""
        axes = (axis and rule(index, axis) for index, axis in enumerate(self.mapping.axes))
        return replace(self.mapping, axes=tuple(axes))

    def not_local(self, why: str, mapping: AxisMapping | None = None) -> AxisMapping:
        """Return the axis mapping, marked as not local because of this call."""
        mapping = mapping or self._assumed_mapping()
        return replace(mapping, not_local=mapping.not_local or f"{self.where()} {why}")

    def unknown(self) -> AxisMapping:
        """Return the axis mapping, marked as having passed an operator with no rule."""
        mapping = self._assumed_mapping()
        return replace(mapping, unknown=mapping.unknown or self.where())

    def require(self, wrong_axes: Iterable[int], fault: str) -> None:
        """Raise a `SizeError` if `wrong_axes` is not empty."""
        if axes := set(wrong_axes):
            raise SizeError(f"{self.where()} {fault}", axes)

    def _assumed_mapping(self) -> AxisMapping:
        """Return a mapping of the axes whose size is unchanged, to guide the shape search."""
        old, new = self.input.shape, self.output.shape
        return self.moved(
            lambda _, axis: (
                axis if len(old) == len(new) and old[axis.dim] == new[axis.dim] else None
            )
        )
