"""Test-time augmentation: the mean over the views that `model.flips` and `model.planes` ask for.

Each view has a runner of its own, since a mirrored pass counts its pooling grid from the far end of
the volume. All views of a region are cut from one read of the input, unless they blend windows:
those reach into later regions, each plane's by another length.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from funlib.geometry import Coordinate, Roi
from torch import Tensor

from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.inference import Head, Inference
from blockpredict.engine.mirror_mean import MirrorMean, flipped, negated
from blockpredict.engine.runners.interface import (
    BeforePass,
    Passes,
    Region,
    Runner,
    TakePartial,
    counting_on,
)
from blockpredict.engine.runners.sweeps import SweepPasses
from blockpredict.engine.runners.tiles import TilePasses
from blockpredict.geometry.blocks import Triple, slices_of
from blockpredict.geometry.mirroring import mirrored
from blockpredict.geometry.planes import Planes, View, inverse, transposed
from blockpredict.geometry.receptive_field import Tile


class AugmentingRunner:
    """The `Runner` that averages a runner for each view."""

    streams = False

    def __init__(
        self, inference: Inference, feeder: Feeder, make_runner: Callable[[Triple, Feeder], Runner]
    ) -> None:
        """`make_runner` takes the order of a view's axes, and the feeder of that view."""
        planes = inference.planes
        self._mirroring, self._planes, self._feeder = planes.volume_mirroring, planes, feeder
        self._heads = inference.network_spec.heads
        self._channels = [head.channels for head in self._heads]
        self._lengths = self._mirroring.output_lengths
        self._shares_read = planes.overlap is None
        self._feeders = {
            view: _ViewFeeder(feeder, view, self._mirroring.input_lengths, self._shares_read)
            for view in planes.views
        }
        self._runners = {view: make_runner(view.order, own) for view, own in self._feeders.items()}

    def prepare(self, region: Region) -> Passes:
        each, tiles = dict[View, Passes](), []
        for view, runner in self._runners.items():
            each[view] = passes = runner.prepare(self._in_view(region, view))
            if self._shares_read:
                assert isinstance(passes, SweepPasses | TilePasses), "a view has no slabs"
                tiles += self._feeders[view].as_stored(passes.reads)
        raw = self._feeder.read(tiles) if tiles else None
        return functools.partial(self._run, region.roi, each, raw)

    def _run(
        self,
        roi: Roi,
        each: dict[View, Passes],
        raw: RawInput | None,
        take: TakePartial,
        before_pass: BeforePass,
    ) -> None:
        """Run the passes of each view, and hand over their mean as one part."""
        mean = MirrorMean(self._mirroring, self._channels, roi, Roi((0, 0, 0), self._lengths))

        def add(view: View, partial: Roi, values: Sequence[Tensor]) -> None:
            back = inverse(view.order)
            in_model = tuple(back[axis] for axis in view.mirror)
            values = negated(values, self._heads, self._mirroring.vectors, in_model)
            values = _along_volume_axes(values, self._heads, self._planes, view.order)
            place = mirrored(transposed(partial, back), view.mirror, self._lengths)
            mean.add(view.mirror, place, [v.permute(0, *(1 + a for a in back)) for v in values])

        for number, (view, passes) in enumerate(each.items(), 1):
            self._feeders[view].held = raw
            try:
                passes(functools.partial(add, view), counting_on(before_pass, len(each) - number))
            finally:
                self._feeders[view].held = None
        take(roi, [total.div_(len(self._planes.orders)) for total in mean.finish()])

    def _in_view(self, region: Region, view: View) -> Region:
        """Return the part of a view that a region takes its values from."""
        needed, wanted = self._mirroring.needed(region.roi, view.mirror), None
        if region.wanted is not None:
            wanted = np.zeros(needed.shape, bool)
            for shift in self._mirroring.shifts(view.mirror):
                moved = region.roi + Coordinate(shift)
                if not (part := moved.intersect(needed)).empty:
                    wanted[slices_of(part, needed)] |= region.wanted[slices_of(part, moved)]
            wanted = np.flip(wanted, view.mirror).transpose(view.order)
        roi = transposed(mirrored(needed, view.mirror, self._lengths), view.order)
        return Region(roi, wanted, region.carry)


class _ViewFeeder(Feeder):
    """Cuts the tiles of one view from a read of its own, or from `held`, which all views share."""

    def __init__(self, feeder: Feeder, view: View, lengths: Triple, shares_read: bool) -> None:
        self._shares_read = shares_read
        self._plain, self._view, self._lengths = feeder, view, lengths
        self.held: RawInput | None = None  # belongs to the computing thread

    def read(self, tiles: Sequence[Tile]) -> RawInput:
        if self._shares_read:
            return RawInput(tiles[0].read, [])
        return self._plain.read(self.as_stored(tiles))

    def tiles(self, raw: RawInput, tiles: Sequence[Tile]) -> list[Tensor]:
        stored, (order, mirror) = self.as_stored(tiles), self._view
        source = self.held if self._shares_read else raw
        if not (source and all(source.roi.contains(tile.read) for tile in stored)):
            source = self._plain.read(stored)  # a self-check may look beyond the region
        batches = self._plain.tiles(source, stored)
        batches = [flipped(batch, mirror) for batch in batches] if mirror else batches
        return [batch.permute(0, 1, *(2 + axis for axis in order)) for batch in batches]

    def as_stored(self, tiles: Sequence[Tile]) -> list[Tile]:
        """Return tiles that read the same voxels from the volume as it is stored."""
        moved, back = [], inverse(self._view.order)
        for tile in tiles:
            spans = tuple(tile.spans[axis] for axis in back)
            begin = mirrored(Tile(spans).read, self._view.mirror, self._lengths).begin
            starts = zip(spans, begin, strict=True)
            moved.append(Tile(tuple(span._replace(start=start) for span, start in starts)))
        return moved


def _along_volume_axes(
    values: Sequence[Tensor], heads: Sequence[Head], planes: Planes, order: Triple
) -> Sequence[Tensor]:
    """Move one plane's components to the channels of the volume's axes.

    They are weighted so that the mean of all planes is that of the planes that contain the axis.
    """
    if not planes.turns_vectors:
        return values
    vectors, results = planes.mirroring.vectors, [own.clone() for own in values]
    for result, own, head in zip(results, values, heads, strict=True):
        for part, channel in zip(result.unbind(-4), head.channels, strict=True):
            axis = next((axis for axis in range(3) if channel in vectors[axis]), None)
            if axis == order[0]:
                part.zero_()
            elif axis is not None:
                source = vectors[order.index(axis)][vectors[axis].index(channel)]
                weight = len(planes.orders) / len(planes.containing(axis))
                part.copy_(own.select(-4, head.channels.index(source))).mul_(weight)
    return results
