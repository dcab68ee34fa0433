"""What a method is given of a block, and what its stored values stand for."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import xxhash
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.volume_info import Normalization
from blockpredict.plans import Plan
from blockpredict.tasks.segment.merging import FragmentTables
from blockpredict.volumes.sources import Sources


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


@dataclass(frozen=True)
class BlockInput:
    """A block's stored values and mask, with their context. Regions are of the output array."""

    block: Roi
    read: Roi
    values: NDArray[Any]  # c, z, y, x
    inside: NDArray[np.bool_] | None
    normalization: Normalization
    earlier: NDArray[np.int64] | None = None  # the objects of the method's pass before
    fragments: FragmentTables | None = None  # its fragments, for a pass that `takes` those

    def digest(self) -> NDArray[np.uint8]:
        hashed = xxhash.xxh3_128(self.values.data)
        hashed.update(b"" if self.inside is None else np.ascontiguousarray(self.inside).data)
        return np.frombuffer(hashed.digest(), np.uint8)

    def within_mask(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return chosen if self.inside is None else chosen & self.inside

    def above(self, channel: int, threshold: float) -> NDArray[np.bool_]:
        """Return the voxels inside the mask whose value stands for more than the threshold."""
        return self.within_mask(self._meaning(channel).above(self.values[channel], threshold))

    def as_uint8(self, channel: int, is_boundary: bool = False) -> NDArray[np.uint8]:
        """Return a channel of probabilities as 0 to 255. Any other value stops the run."""
        meaning, values = self._meaning(channel), self.values[channel]
        inside = True if self.inside is None else self.inside
        # An unknown affinity joins nothing, but an unknown boundary would join all around it.
        if (value := meaning.no_probability(values, inside, is_boundary)) is not None:
            raise StopRunError(
                f"Channel {channel} of the input has {value:.3g} in {self.read}, but this method "
                "needs 0 to 1. Predict with `activation: sigmoid`, set input.normalize, or leave "
                "those voxels out with a mask."
            )
        return meaning.as_uint8(values)

    def _meaning(self, channel: int) -> Meaning:
        return Meaning(self.normalization.scale[channel], self.normalization.shift[channel])


def with_context(plan: Plan, block: Roi, context: Triple) -> Roi:
    """Grow a block, but not beyond the ROI, which is all that a segmentation sees."""
    more = Coordinate(context)
    return block.grow(more, more).intersect(Roi((0, 0, 0), plan.shape))


def read_block(
    plan: Plan, sources: Sources, block: Roi, context: Triple = (0, 0, 0), time: int = 0
) -> BlockInput:
    """Read the input and the mask for a region of the output. `sources` are at that time point."""
    read, mask = with_context(plan, block, context), sources.mask_on(plan)
    inside = mask.read(read + plan.corner) if mask else None
    values = sources.inputs[0].read(read + plan.corner)
    return BlockInput(block, read, values, inside, plan.normalizations(time)[0])


def fraction(value: float) -> Fraction:
    """Return the simple fraction that a float was meant as, such as 2/5 or 1/255."""
    return Fraction(value).limit_denominator(10**7) or Fraction(value)
