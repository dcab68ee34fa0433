"""The geometry of `model.flips`: the mirrored passes, where they lie, and what they read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from funlib.geometry import Coordinate, Roi

from blockpredict.geometry.blocks import Triple, round_up, triple
from blockpredict.geometry.receptive_field import AxisGeometry, AxisTiler

Mirror = tuple[int, ...]  # the axes that one pass reverses, as 0, 1, 2 for z, y, x
NO_SHIFT = (0, 0, 0)


class ChannelSource(NamedTuple):
    """Where a pass that is mirrored back has a channel's voxel v: in `channel`, at v + `shift`."""

    channel: int
    shift: Triple


@dataclass(frozen=True)
class Mirroring:
    """The passes that one job averages. With no flips, there is only the plain pass."""

    flips: Mirror
    neighborhoods: Sequence[Sequence[Triple]]  # for each output; empty if none has affinities
    by_tile: bool  # whether each tile is mirrored, rather than the volume
    axes: Sequence[AxisGeometry]
    input_shape: Triple
    vectors: Sequence[Sequence[int]]  # the channels that point along z, y and x

    @property
    def mirrors(self) -> list[Mirror]:
        """Every combination of the flips, the plain pass first."""
        counts = range(len(self.flips) + 1)
        return [mirror for n in counts for mirror in itertools.combinations(self.flips, n)]

    @property
    def of_volume(self) -> bool:
        return bool(self.flips) and not self.by_tile

    @property
    def input_lengths(self) -> Triple:
        """The input's shape, grown to whole output voxels so that the mirrored grid is the same."""
        rows = zip(self.axes, self.input_shape, strict=True)
        return triple([round_up(n, axis.scale.denominator) for axis, n in rows])

    @property
    def output_lengths(self) -> Triple:
        rows = zip(self.axes, self.input_shape, strict=True)
        return triple([axis.output_length(n) for axis, n in rows])

    def offsets(self, output: int) -> Sequence[Triple]:
        """Return the offsets of the affinity channels in the result that an output selects."""
        return self.neighborhoods[output] if self.neighborhoods else ()

    def source(self, output: int, channel: int, mirror: Mirror) -> ChannelSource | None:
        """Find a channel in a mirrored pass. Return None for an affinity that the pass lacks."""
        offsets = self.offsets(output)
        if channel >= len(offsets):
            return ChannelSource(channel, NO_SHIFT)
        wanted = offsets[channel]
        for other in (channel, *range(len(offsets))):
            joins = Coordinate(-n if i in mirror else n for i, n in enumerate(offsets[other]))
            if joins == wanted:
                return ChannelSource(other, NO_SHIFT)
            if -joins == wanted:  # the same two voxels, stored at the other one
                return ChannelSource(other, wanted)
        return None

    def shifts(self, mirror: Mirror) -> set[Triple]:
        """Return where a pass that is mirrored back has a voxel's channels, seen from the voxel."""
        rows = enumerate(self.neighborhoods)
        sources = (
            self.source(n, channel, mirror) for n, own in rows for channel in range(len(own))
        )
        return {NO_SHIFT, *(source.shift for source in sources if source)}

    def needed(self, roi: Roi, mirror: Mirror) -> Roi:
        """Return the output voxels of a pass, mirrored back, that a region takes values from."""
        needed = roi
        for shift in self.shifts(mirror):
            needed = needed.union(roi + Coordinate(shift))
        return needed.intersect(Roi((0, 0, 0), self.output_lengths))

    def window(self, axis: int, tiler: AxisTiler, begin: int, end: int) -> tuple[int, int]:
        """Return the input voxels that any of the passes reads for these output voxels."""
        if not self.of_volume:
            return tiler.window(begin, end)
        shifts = [0, *(offset[axis] for own in self.neighborhoods for offset in own)]
        outputs = self.output_lengths[axis]
        begin, end = max(0, begin + min(shifts)), min(outputs, end + max(shifts))
        first, last = tiler.window(begin, end)
        if axis not in self.flips:
            return first, last
        low, high = tiler.window(outputs - end, outputs - begin)
        length = self.input_lengths[axis]
        return min(first, length - high), max(last, length - low)


def mirrored(roi: Roi, mirror: Mirror, lengths: Triple) -> Roi:
    """Return where a box lies once a volume of this shape is mirrored."""
    begin = [lengths[i] - roi.end[i] if i in mirror else roi.begin[i] for i in range(3)]
    return Roi(begin, roi.shape)
