"""What each method makes of one block of its input."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray
from scipy import ndimage

from blockpredict.config import SegmentConfig
from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import slices_of
from blockpredict.plans import Plan
from blockpredict.tasks.segment.pieces import Integers, Pieces
from blockpredict.tasks.segment.values import Meaning, fraction


@dataclass(frozen=True)
class BlockInput:
    """A block's stored values and mask, with their context. Regions are of the output array."""

    block: Roi
    read: Roi
    values: NDArray[Any]
    inside: NDArray[np.bool_] | None

    def digest(self) -> NDArray[np.uint8]:
        hashed = xxhash.xxh3_128(self.values.data)
        hashed.update(b"" if self.inside is None else np.ascontiguousarray(self.inside).data)
        return np.frombuffer(hashed.digest(), np.uint8)


class Method:
    """A plan's `segment` section, applied to blocks."""

    def __init__(self, plan: Plan) -> None:
        assert plan.config.segment
        self.settings: SegmentConfig = plan.config.segment
        self.shape, self._edges, self._smooth = plan.shape, plan.edges, plan.smooth
        linear = plan.inputs[0].normalization
        self._meanings = list(map(Meaning, linear.scale, linear.shift))

    @property
    def shown(self) -> list[int]:
        """The channels whose mean is drawn under the objects."""
        return sorted({edge[0] for edge in self._edges if edge}) or [0]

    def with_context(self, block: Roi, voxels: int) -> Roi:
        """Grow a block, but not beyond the ROI, which is all that a segmentation sees."""
        more = Coordinate((voxels,) * 3)
        return block.grow(more, more).intersect(Roi((0, 0, 0), self.shape))

    def first_pieces(self, given: BlockInput) -> Pieces:
        """Return a block's fragments, its components, or for `seeded` the components of seeds."""
        settings = self.settings
        if settings.method == "agglomerate":
            from blockpredict.tasks.segment.fragments import fragment_pieces  # needs numba

            axes = [axis for axis, edge in enumerate(self._edges) if edge]
            place = given.read, given.block, self.shape
            return fragment_pieces(
                self._weights(given), *place, axes, self._smooth, settings.per_section
            )
        chosen = self._foreground(given)
        if settings.method == "seeded":
            limit = -(-255 * fraction(settings.seed_below) // 1)
            chosen &= self._as_uint8(given, 1) < limit
        labels, count = ndimage.label(chosen)
        return Pieces.of(labels, count, given.block, self.shape)

    def grown_pieces(self, given: BlockInput, seeds: Integers) -> Pieces:
        """Grow the whole volume's seeds, as they are in `given.read`. A piece is one seed's."""
        from blockpredict.tasks.segment.growing import grow  # needs numba

        grow(seeds, self._foreground(given), self._as_uint8(given, 1), self.settings.steps)
        own = seeds[slices_of(given.block, given.read)]
        # Only where a value differs from the one before, which spares sorting every voxel.
        flat = own.ravel()
        names = np.union1d(0, np.append(flat[0], flat[1:][flat[1:] != flat[:-1]]))
        pieces = Pieces.of(names.searchsorted(own), len(names) - 1, given.block, self.shape)
        return Pieces(pieces.labels, {"measures": pieces.tables["measures"], "seeds": names[1:]})

    def _foreground(self, given: BlockInput) -> NDArray[np.bool_]:
        if self.settings.boundaries:
            above = 255 - self._as_uint8(given, 0) > 255 * fraction(self.settings.threshold) // 1
        else:
            above = self._meanings[0].above(given.values[0], self.settings.threshold)
        return above if given.inside is None else above & given.inside

    def _as_uint8(self, given: BlockInput, channel: int) -> NDArray[np.uint8]:
        meaning, values = self._meanings[channel], given.values[channel]
        inside = True if given.inside is None else given.inside
        # An unknown affinity joins nothing, but an unknown boundary would join all around it.
        is_boundary = self.settings.boundaries or self.settings.method == "seeded"
        if (value := meaning.no_probability(values, inside, is_boundary)) is not None:
            raise StopRunError(
                f"Channel {channel} of the input has {value:.3g} in {given.read}, but this method "
                "needs 0 to 1. Predict with `activation: sigmoid`, set input.normalize, or leave "
                "those voxels out with a mask."
            )
        return meaning.as_uint8(values)

    def _weights(self, given: BlockInput) -> NDArray[np.uint8]:
        """Return the weight of each edge at its lower voxel. One to a masked voxel weighs 0."""
        weights = np.zeros((3, *given.read.shape), np.uint8)
        for axis, edge in enumerate(self._edges):
            if edge is None:
                continue
            channel, sign = edge
            values = np.moveaxis(self._as_uint8(given, channel), axis, 0)
            own = np.moveaxis(weights[axis], axis, 0)[:-1]
            if self.settings.boundaries:
                own[:] = 255 - np.maximum(values[:-1], values[1:])
            else:
                own[:] = values[:-1] if sign > 0 else values[1:]
            if given.inside is not None:
                inside = np.moveaxis(given.inside, axis, 0)
                own *= inside[:-1] & inside[1:]
        return weights
