"""One operator call, as a rule sees it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from blockpredict.models.tracing.errors import SizeError
from blockpredict.models.tracing.tracks import Axis, Track

AxisRule = Callable[[int, Axis], Axis | None]


@dataclass
class Call:
    """An operator's arguments and result, with methods that build the track of its output."""

    name: str  # without overload or trailing underscore
    arguments: dict[str, Any]  # by their names in the operator's schema, defaults included
    tracked: list[tuple[Tensor, Track]]  # the arguments that depend on the model's input
    run: Callable[[], Any]
    where: Callable[[], str]  # names the layer
    lenient: bool  # mark a wrong size as not local, instead of raising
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
        """The first tracked argument's axes, with `not_local` and `unknown` from any argument."""
        tracks = [track for _, track in self.tracked]
        return Track(
            tracks[0].axes,
            next((track.not_local for track in tracks if track.not_local), None),
            next((track.unknown for track in tracks if track.unknown), None),
        )

    def dims(self, name: str) -> set[int]:
        """Return the dimensions that an argument names: all of them if it is None or empty."""
        value = self.arguments.get(name)
        dims = [value] if isinstance(value, int) else value or range(self.input.ndim)
        return {dim % max(1, self.input.ndim) for dim in dims}

    def moved(self, rule: AxisRule) -> Track:
        """Return the track with `rule` applied to each axis."""
        axes = (axis and rule(index, axis) for index, axis in enumerate(self.track.axes))
        return replace(self.track, axes=tuple(axes))

    def not_local(self, why: str, track: Track | None = None) -> Track:
        """Return the track, marked as not local because of this call."""
        track = track or self._assumed_track()
        return replace(track, not_local=track.not_local or f"{self.where()} {why}")

    def unknown(self) -> Track:
        """Return the track, marked as having passed an operator with no rule."""
        track = self._assumed_track()
        return replace(track, unknown=track.unknown or self.where())

    def require(self, wrong_axes: Iterable[int], fault: str) -> None:
        """Raise a `SizeError` if `wrong_axes` is not empty."""
        if axes := set(wrong_axes):
            raise SizeError(f"{self.where()} {fault}", axes)

    def _assumed_track(self) -> Track:
        """Return a track that keeps the axes whose size is unchanged, to guide the shape search."""
        old, new = self.input.shape, self.output.shape
        return self.moved(
            lambda _, axis: (
                axis if len(old) == len(new) and old[axis.dim] == new[axis.dim] else None
            )
        )
