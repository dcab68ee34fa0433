"""The input sizes that a file declares."""

from collections.abc import Sequence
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


def check_shapes(shapes: Sequence[Sequence[int]], declared: Sequence[Sequence[Sizes]]) -> None:
    """Raise unless the shapes are among those that the file declares.

    Runtimes check fixed sizes at best, and at a wrong size a graph can run with wrong crops.
    """
    if len(shapes) != len(declared):
        raise ValueError(f"the model takes {len(declared)} input(s), and was given {len(shapes)}")
    for shape, allowed in zip(shapes, declared, strict=True):
        if len(shape) != len(allowed) or not all(map(Sizes.__contains__, allowed, shape)):
            raise ValueError(
                f"the model takes the shape [{', '.join(map(str, allowed))}], not {list(shape)}"
            )


def spatial_ndim(ranks: Sequence[int], subject: str) -> int:
    if set(ranks) not in ({4}, {5}):
        raise ModelError(
            f"{subject} takes inputs with {list(ranks)} axes. Export it for inputs shaped "
            "(batch, channel, y, x), or all shaped (batch, channel, z, y, x)."
        )
    return ranks[0] - 2
