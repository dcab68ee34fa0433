"""How a model maps one axis, and where its tiles lie. Everything here is in whole voxels.

Along one axis, the whole-volume pass pads the input by `pad` voxels in front, and behind up to an
accepted size. A tile is a window of that padded input which starts at a multiple of `step`, so
that it meets the same pooling grid. Its output is that of the whole pass, but for the `border` at
each end that does not touch a face of the padded input.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, NamedTuple

from funlib.geometry import Roi
from pydantic import Field

from blockpredict.geometry.blocks import ceil_div, round_up
from blockpredict.storage.records import Record


class Span(NamedTuple):
    """One tile along one axis."""

    start: int  # first input voxel, negative in the padding
    size: int
    first_output: int  # the output voxel at which the model's result starts
    keep_from: int  # output voxels
    keep_to: int


class AxisGeometry(Record):
    """How the model maps one axis. The defaults are a model that works section by section.

    Planning asks it thousands of times, so it reckons in integers: fractions are far slower.
    """

    scale: Fraction = Fraction(1)
    shrink: Fraction = Fraction(0)  # input voxels by which the output is smaller than the input
    # The output voxels that depend on the model's own padding.
    border: Annotated[tuple[int, int], Field(alias="halo")] = (0, 0)
    step: int = 1
    min_size: int = 1
    max_size: int = 2**16
    size_step: int = 1  # it accepts min_size, min_size + size_step, ... up to max_size
    spreads: bool = False  # whether overlapping tiles lie and weigh as nnU-Net's, not as MONAI's
    tapers: bool = False  # with `spreads`: as Cellpose's instead

    @property
    def is_fixed(self) -> bool:
        return self.min_size == self.max_size

    @property
    def largest_size(self) -> int:
        return self.max_size - (self.max_size - self.min_size) % self.size_step

    @property
    def pad(self) -> int:
        """The padding in front: half the shrink, grown to end on an output voxel's edge."""
        (up, down), lost = self.scale.as_integer_ratio(), self._lost_in_front
        pad = ceil_div(lost, up)
        while (pad * up - lost) % down:
            pad += 1
        return pad

    @property
    def skip(self) -> int:
        """Output voxels of the whole pass that lie in front of the volume."""
        return (self.pad * self.scale.numerator - self._lost_in_front) // self.scale.denominator

    @property
    def _lost(self) -> tuple[int, int]:
        """The shrink as a ratio, in fine voxels. An input voxel has `scale.numerator` of those."""
        return self.shrink.numerator * self.scale.numerator, self.shrink.denominator

    @property
    def _lost_in_front(self) -> int:
        """Half of that, in whole fine voxels."""
        lost, per = self._lost
        return lost // (2 * per)

    @property
    def context(self) -> tuple[int, int]:
        """The input voxels that an output voxel depends on, before and after its own."""
        (up, down), (lost, per) = self.scale.as_integer_ratio(), self._lost
        behind = ceil_div(lost - self._lost_in_front * per, up * per)
        before, after = (ceil_div(border * down, up) for border in self.border)
        return self.pad + before, behind + after

    @property
    def output_step(self) -> int:
        return self.step * self.scale.numerator // self.scale.denominator

    def output_size(self, size: int) -> int:
        """Return the size of the model's result for a tile of this size."""
        (up, down), (lost, per) = self.scale.as_integer_ratio(), self._lost
        return (size * up * per - lost) // (down * per)

    def output_length(self, length: int) -> int:
        """Return the output's length for a volume of this length."""
        return math.ceil(length * self.scale)

    def size_for(self, outputs: int) -> int:
        """Return the least accepted size with so many output voxels. It may exceed `max_size`."""
        (up, down), (lost, per) = self.scale.as_integer_ratio(), self._lost
        needed = ceil_div(outputs * down * per + lost, up * per)
        return self.min_size + round_up(max(0, needed - self.min_size), self.size_step)

    def advance(self, size: int) -> int:
        """Return the distance from one tile of this size to the next, in output voxels."""
        trusted = self.output_size(size) - sum(self.border)
        if self.is_fixed:
            trusted -= (self.skip - self.border[0]) % self.output_step
        return trusted // self.output_step * self.output_step

    def period(self, overlap: float | None) -> int:
        """Return the input voxels after which the grid of tiles repeats."""
        if not self.is_fixed:
            return self.step
        if overlap is None:
            return max(1, int(self.advance(self.min_size) / self.scale))
        unit, extent = self.scale.denominator, self.output_size(self.min_size) / self.scale
        return max(unit, int(extent * (1 - overlap)) // unit * unit)


class AxisTiler:
    """Cuts a range of output voxels into tiles, along one axis of one volume."""

    def __init__(self, axis: AxisGeometry, length: int, overlap: float | None = None) -> None:
        if axis.tapers and axis.is_fixed:  # Cellpose's window is no longer than the padded volume
            size = min(axis.min_size, _cellpose_padded(length))
            axis = axis.model_copy(update={"min_size": size, "max_size": size})
        self.axis, self.overlap = axis, overlap
        self._pad, self._skip = axis.pad, axis.skip
        self._outputs = axis.output_length(length)
        self._padded = axis.size_for(self._outputs + self._skip)

    def sizes(self, begin: int, end: int) -> dict[int, int]:
        """Return {tile size: tile count}, with the least size for each possible count."""
        axis = self.axis
        if axis.is_fixed:
            return {axis.min_size: len(self.spans(begin, end, axis.min_size))}
        needed = self._reach(end) - int(self._start_for(begin) * axis.scale)
        sizes = {}
        single = axis.size_for(needed)
        size = min(single, axis.largest_size)
        while size >= axis.min_size and (size == single or axis.advance(size) > 0):
            count = self._count(size, needed)
            low, high = 0, (size - axis.min_size) // axis.size_step
            while low < high:
                middle = (low + high) // 2
                if self._count(axis.min_size + middle * axis.size_step, needed) <= count:
                    high = middle
                else:
                    low = middle + 1
            size = axis.min_size + low * axis.size_step
            sizes[size] = int(count)
            size -= axis.size_step
        return sizes

    def spans(self, begin: int, end: int, size: int) -> list[Span]:
        """Cover a range of output voxels with tiles of this size."""
        if self.axis.is_fixed:
            overlapping = self._spread if self.axis.spreads else self._overlapping
            tiles = self._on_grid if self.overlap is None else overlapping
            return list(tiles(begin, end))
        spans = []
        while begin < end:
            start = min(self._start_for(begin), self._padded - size)
            spans.append(self._span(start, size, begin, min(end, self.trusted(start, size)[1])))
            begin = spans[-1].keep_to
        return spans

    def window(self, begin: int, end: int) -> tuple[int, int]:
        """Return the input voxels that one tile for these output voxels reads.

        With pooling, a voxel depends on its whole cell of the grid, and on the context of that.
        """
        if self.axis.is_fixed:
            spans = self.spans(begin, end, self.axis.min_size)
            return spans[0].start, spans[-1].start + spans[-1].size
        start = self._start_for(begin)
        size = self.axis.size_for(self._reach(end) - int(start * self.axis.scale))
        return start - self._pad, start + size - self._pad

    def trusted(self, start: int, size: int) -> tuple[int, int]:
        """Return the output range where a tile at padded `start` equals the whole pass."""
        first = int(start * self.axis.scale) - self._skip
        before = self.axis.border[0] if start > 0 else 0
        after = self.axis.border[1] if start + size < self._padded else 0
        last = first + self.axis.output_size(size)
        return max(0, first + before), min(self._outputs, last - after)

    def check_span(self, span: Span) -> Span:
        """Return a small, shifted span that keeps the voxels on which it must agree with `span`.

        Return `span` itself where the volume has room for no other.
        """
        axis, here = self.axis, span.start + self._pad
        size = min(span.size, axis.size_for(sum(axis.border) + max(4, axis.output_step)))
        middle = min(self._start_for((span.keep_from + span.keep_to) // 2), self._padded - size)
        own = self.trusted(here, span.size)
        # A shift by a multiple of 2 or 3 steps would hide a step that is really that much larger.
        shifted = [
            start
            for start in range(middle, middle - 4 * axis.step, -axis.step)
            if math.gcd((start - here) // axis.step, 6) == 1
        ]
        for start in (*shifted, here + axis.step, here - axis.step, middle):
            other = self.trusted(start, size)
            begin, end = max(own[0], other[0]), min(own[1], other[1])
            if (
                0 <= start <= self._padded - size
                and begin < end
                and (start, size) != (here, span.size)
            ):
                return self._span(start, size, begin, end)
        return span

    def _count(self, size: int, needed: int) -> float:
        left, advance = needed - self.axis.output_size(size), self.axis.advance(size)
        return 1 if left <= 0 else math.inf if advance <= 0 else 1 + ceil_div(left, advance)

    def _reach(self, end: int) -> int:
        return min(end + self._skip + self.axis.border[1], self.axis.output_size(self._padded))

    def _start_for(self, begin: int) -> int:
        steps = (begin + self._skip - self.axis.border[0]) // self.axis.output_step
        return max(0, steps * self.axis.step)

    def _span(self, start: int, size: int, begin: int, end: int) -> Span:
        first = int(start * self.axis.scale) - self._skip
        return Span(start - self._pad, size, first, begin, end)

    def _on_grid(self, begin: int, end: int) -> Iterator[Span]:
        """Yield fixed-size tiles on a grid.

        The grid starts at voxel 0, so a voxel's tile is the same for any block or ROI.
        """
        size = self.axis.min_size
        advance = self._outputs if size == self._padded else self.axis.advance(size)
        for cell in range(begin // advance * advance, end, advance):
            start = min(self._start_for(cell), self._padded - size)
            yield self._span(start, size, max(begin, cell), min(end, cell + advance))

    def _overlapping(self, begin: int, end: int) -> Iterator[Span]:
        """Yield the windows of MONAI's sliding_window_inference over the whole volume."""
        axis, size = self.axis, self.axis.min_size
        assert self.overlap is not None
        unit, outputs = axis.scale.denominator, axis.output_size(size)
        last = math.ceil((self._outputs + self._skip - outputs) / axis.scale)
        if last <= 0:
            starts = [-(-last // 2 // unit * unit)]
        else:
            interval = axis.period(self.overlap)
            lowest = max(0, math.floor((begin - outputs) / axis.scale)) // interval * interval
            highest = min(last, math.ceil((end + self._skip) / axis.scale))
            starts = [*range(lowest, highest, interval), last]
        for start in starts:
            first = int(start * axis.scale) - self._skip
            if max(begin, first) < min(end, first + outputs):
                yield self._span(start, size, max(begin, first), min(end, first + outputs))

    def _spread(self, begin: int, end: int) -> Iterator[Span]:
        """Yield windows that lie evenly from face to face: nnU-Net's, or Cellpose's."""
        size, last = self.axis.min_size, self._outputs - self.axis.min_size
        assert self.overlap is not None
        if self.axis.tapers:
            starts = self._cellpose_starts(begin, end)
        elif last <= 0:
            starts = [-(-last // 2)]
        else:
            gaps = min(last, math.ceil(last / (size * (1 - self.overlap))))
            gap = last / gaps
            near = range(max(0, int((begin - size) / gap)), min(gaps, math.ceil(end / gap)) + 1)
            starts = [round(gap * index) for index in near]
        for start in starts:
            if max(begin, start) < min(end, start + size):
                yield self._span(start, size, max(begin, start), min(end, start + size))

    def _cellpose_starts(self, begin: int, end: int) -> list[int]:
        """Return where Cellpose's windows near a range begin. They cover its padding too."""
        size, padded = self.axis.min_size, _cellpose_padded(self._outputs)
        before, last = (padded - self._outputs) // 2, padded - size
        if not last:
            return [-before]
        assert self.overlap is not None
        gaps = min(last, math.ceil((1 + 2 * self.overlap) * padded / size) - 1)
        gap = last / gaps
        near = range(
            max(0, int((begin - size) / gap)), min(gaps, int((end + before) / gap) + 1) + 1
        )
        return [(int(gap * index) if index < gaps else last) - before for index in near]


def _cellpose_padded(length: int) -> int:
    return round_up(length, 16) + 16


@dataclass(frozen=True)
class Tile:
    """The input that the model sees at once, and the part of its output that is kept."""

    spans: tuple[Span, ...]

    @property
    def read(self) -> Roi:
        """The input voxels that the tile reads, padding included."""
        return Roi([s.start for s in self.spans], [s.size for s in self.spans])

    @property
    def keep(self) -> Roi:
        """The output voxels that are taken from this tile."""
        return Roi([s.keep_from for s in self.spans], [s.keep_to - s.keep_from for s in self.spans])

    @property
    def crop(self) -> tuple[slice, ...]:
        """Where the kept part is in the model's result."""
        return tuple(
            slice(s.keep_from - s.first_output, s.keep_to - s.first_output) for s in self.spans
        )
