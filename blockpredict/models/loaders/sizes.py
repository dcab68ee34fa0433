"""The input sizes that a file declares."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from blockpredict.errors import ModelError


@dataclass(frozen=True)
class Sizes:
    """The sizes that an axis accepts: `example` plus any multiple of `step`, which may be 0."""

    example: int
    step: int = 0

    def __contains__(self, size: int) -> bool:
        return (size - self.example) % self.step == 0 if self.step else size == self.example

    def __str__(self) -> str:
        if self.step < 2:
            return "any" if self.step else str(self.example)
        return f"{self.step}n + {self.example % self.step}".removesuffix(" + 0")


class ShapeGuard:
    """Refuses the shapes that a file does not declare, unless it `is_lifted`.

    Runtimes check fixed sizes at best, and at a wrong size a graph can run with wrong crops.
    """

    def __init__(self, declared: Sequence[Sequence[Sizes]]) -> None:
        self.declared, self.is_lifted = declared, False

    @property
    def has_one_shape(self) -> bool:
        """Whether only the first axis, the batch, may vary."""
        return not any(sizes.step for shape in self.declared for sizes in shape[1:])

    def check(self, shapes: Sequence[Sequence[int]]) -> None:
        if len(shapes) != len(self.declared):
            count = len(self.declared)
            raise ValueError(f"the model takes {count} input(s), and was given {len(shapes)}")
        for shape, allowed in zip(shapes, self.declared, strict=True):
            fits = self.is_lifted or all(map(Sizes.__contains__, allowed, shape))
            if len(shape) != len(allowed) or not fits:
                raise ValueError(
                    f"the model takes the shape [{', '.join(map(str, allowed))}], not {list(shape)}"
                )

    @contextmanager
    def enforced(self) -> Iterator[None]:
        was_lifted, self.is_lifted = self.is_lifted, False
        try:
            yield
        finally:
            self.is_lifted = was_lifted


def spatial_ndim(ranks: Sequence[int], subject: str) -> int:
    if set(ranks) not in ({4}, {5}):
        raise ModelError(
            f"{subject} takes inputs with {list(ranks)} axes. Export it for inputs shaped "
            "(batch, channel, y, x), or all shaped (batch, channel, z, y, x)."
        )
    return ranks[0] - 2
