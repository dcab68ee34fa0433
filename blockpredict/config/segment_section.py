"""The `segment` section of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    model_validator,
)

from blockpredict.config.fields import Location, Neighbor, Section

_METHOD_KEYS = {
    "components": {"boundaries"},
    "agglomerate": {"boundaries", "neighborhood", "smooth", "per_section"},
    "seeded": {"seed_below", "steps", "min_seed"},
}


class SegmentConfig(Section):
    """The `segment` section: how the input's values become objects."""

    method: Literal["components", "agglomerate", "seeded"]
    threshold: float = 0.5
    min_size: NonNegativeInt = 0
    boundaries: bool = False
    neighborhood: tuple[Neighbor, ...] = ()
    smooth: Annotated[int, Field(ge=0, le=32)] | None = None
    per_section: bool = False
    seed_below: Annotated[float, Field(gt=0, le=1)] = 0.3
    steps: Annotated[int, Field(ge=0, le=256)] = 16
    min_seed: NonNegativeInt = 0
    reuse: Location | None = None

    @model_validator(mode="after")
    def _fits_method(self) -> Self:
        others = set().union(*_METHOD_KEYS.values()) - _METHOD_KEYS[self.method]
        given = [key for key in self.changed_keys() if (key, self.smooth) != ("smooth", 0)]
        if stray := [key for key in given if key in others]:
            raise ValueError(f"has `{stray[0]}`, which {self.method} does not use; remove it")
        if (self.method == "agglomerate" or self.boundaries) and not 0 <= self.threshold <= 1:
            raise ValueError("needs a `threshold` from 0 to 1, such as 0.4, also for uint8 values")
        return self

    @property
    def for_pieces(self) -> dict[str, Any]:
        """The settings on which a block's first pieces depend. The others only affect the merge."""
        later = {"min_size", "min_seed", "steps", "reuse"}
        return self.model_dump(
            exclude=later | ({"threshold"} if self.method == "agglomerate" else set())
        )
