"""One operator call, as a rule sees it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from blockpredict.models.probe.findings import SizeError
from blockpredict.models.probe.tracks import Axis, Track

AxisRule = Callable[[int, Axis], Axis | None]


@dataclass
class Call:
    name: str  # without overload or trailing underscore
    arguments: dict[str, Any]  # by their names in the operator's schema, defaults included
    tracked: list[tuple[Tensor, Track]]  # the arguments that depend on the model's input
    run: Callable[[], Any]
    where: Callable[[], str]  # names the layer
    lenient: bool  # note a wrong size as a finding, rather than raise
    # Crops, pads, windows and factors. They must not change with the input's size.
    constants: list[object] = field(default_factory=list)
    margins: dict[int, tuple[int, int]] = field(default_factory=dict)  # cropped off each axis
    factors: dict[int, float] = field(default_factory=dict)  # given, to resize each axis by
    flops: float = 0

    @cached_property
    def result(self) -> Any:
        return self.run()

    @property
    def output(self) -> Tensor:
        return next(leaf for leaf in tree_leaves(self.result) if isinstance(leaf, Tensor))

    @property
    def input(self) -> Tensor:
        return self.tracked[0][0]

    @property
    def track(self) -> Track:
        """The first tracked argument's axes, with the findings of all."""
        tracks = [track for _, track in self.tracked]
        return Track(
            tracks[0].axes,
            next((track.not_local for track in tracks if track.not_local), None),
            next((track.unknown for track in tracks if track.unknown), None),
        )

    def dims(self, name: str) -> set[int]:
        """The dimensions that an argument names. None or nothing means all."""
        value = self.arguments.get(name)
        dims = [value] if isinstance(value, int) else value or range(self.input.ndim)
        return {dim % max(1, self.input.ndim) for dim in dims}

    def moved(self, rule: AxisRule) -> Track:
        axes = (axis and rule(index, axis) for index, axis in enumerate(self.track.axes))
        return replace(self.track, axes=tuple(axes))

    def not_local(self, why: str, track: Track | None = None) -> Track:
        track = track or self._hypothesis()
        return replace(track, not_local=track.not_local or f"{self.where()} {why}")

    def unknown(self) -> Track:
        track = self._hypothesis()
        return replace(track, unknown=track.unknown or self.where())

    def require(self, wrong_axes: Iterable[int], fault: str) -> None:
        if axes := set(wrong_axes):
            raise SizeError(f"{self.where()} {fault}", axes)

    def _hypothesis(self) -> Track:
        """Axes that look untouched, so that the search for a size still has guidance."""
        old, new = self.input.shape, self.output.shape
        return self.moved(
            lambda _, axis: (
                axis if len(old) == len(new) and old[axis.dim] == new[axis.dim] else None
            )
        )
