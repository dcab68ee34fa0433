"""From stored values to what a method looks at: above a threshold, or uint8."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Meaning:
    """What a channel's stored values stand for: stored * scale + shift."""

    scale: float
    shift: float

    def above(self, stored: NDArray[Any], threshold: float) -> NDArray[np.bool_]:
        return self._beyond(stored, threshold, self.scale > 0)

    def no_probability(
        self, stored: NDArray[Any], inside: NDArray[np.bool_] | bool, refuses_nan: bool
    ) -> float | None:
        """Return a value that is clearly not on 0 to 1, if there is one inside."""
        values = stored if inside is True else stored[inside]
        for extreme in (np.minimum, np.maximum) if refuses_nan else (np.fmin, np.fmax):
            meant = (
                float(extreme.reduce(values, None)) * self.scale + self.shift if values.size else 0
            )
            if meant < -0.01 or meant > 1.01 or (refuses_nan and math.isnan(meant)):
                return meant
        return None

    def as_uint8(self, stored: NDArray[Any]) -> NDArray[np.uint8]:
        """Return 0 to 1 as 0 to 255. NaN is 0."""
        if stored.dtype == np.uint8:
            if (fraction(self.scale), self.shift) == (Fraction(1, 255), 0):
                return stored
            return np.asarray(self._rounded(np.arange(256))[stored])
        return np.stack([self._rounded(section) for section in stored])

    def _rounded(self, stored: NDArray[Any]) -> NDArray[np.uint8]:
        values = np.nan_to_num(stored.astype(np.float64) * self.scale + self.shift)
        rounded: NDArray[np.uint8] = np.rint(values.clip(0, 1) * 255).astype(np.uint8)
        return rounded

    def _beyond(self, stored: NDArray[Any], threshold: float, upward: bool) -> NDArray[np.bool_]:
        if stored.dtype.kind == "f":
            limit: Any = np.float64((threshold - self.shift) / self.scale)
        else:
            # In fractions, since 0.4 must be exactly 102 of 255.
            exact = (fraction(threshold) - fraction(self.shift)) / fraction(self.scale)
            limit = math.floor(exact) if upward else math.ceil(exact)
        beyond: NDArray[np.bool_] = stored > limit if upward else stored < limit
        return beyond


def fraction(value: float) -> Fraction:
    """Return the simple fraction that a float was meant as, such as 2/5 or 1/255."""
    return Fraction(value).limit_denominator(10**7) or Fraction(value)
