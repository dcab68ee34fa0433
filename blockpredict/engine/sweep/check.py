"""Checking a sweep on real data against plain passes of the model's own code."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from funlib.geometry import Coordinate, Roi
from torch import Tensor

from blockpredict.engine.agreement import disagreement, scale_of
from blockpredict.engine.feeding import Feeder
from blockpredict.engine.inference import Inference
from blockpredict.engine.memory import Memory
from blockpredict.engine.network import Network
from blockpredict.engine.sweep.model import PartialResult, SweptModel
from blockpredict.engine.sweep.schedule import THINNEST, Schedule
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.receptive_field import Tile
from blockpredict.geometry.tiling import cheapest_tiling

_SIDE = 4  # the least that a check covers, in output voxels


class DisagreementError(Exception):
    """Raised when a sweep's result is not that of a plain pass."""


class SweepCheck:
    """Holds back a column's first rows until plain passes have confirmed them.

    On a CPU, one small tile shows that the graph is the model's. A GPU has kernels for each shape,
    of which some have been wrong in a part of a large tensor. So there the whole cross-section is
    checked, and again for each larger one.
    """

    def __init__(
        self,
        inference: Inference,
        model: SweptModel,
        network: Network,
        feeder: Feeder,
        memory: Memory,
    ) -> None:
        self._inference, self._model, self._network = inference, model, network
        self._feeder, self._memory = feeder, memory
        self._checks_kernels = network.device.type != "cpu"
        self._trust = network.trust

    def checked(
        self, roi: Roi, schedule: Schedule, partials: Iterator[PartialResult]
    ) -> Iterator[PartialResult]:
        """Pass on a column's parts. Raise `DisagreementError`, if at all, before the first."""
        values = schedule.largest_tensor() if self._checks_kernels else 1
        if values > self._trust.swept_values and not self._trust.is_timed:
            axis = schedule.axis
            start = self._start_of(roi, schedule)
            # First, while the sweep holds no memory.
            if expected := self._plain_passes(start):
                end = max(part.end[axis] for part, _ in expected)
                # Blank space would keep a GPU's largest calls out of the check.
                with self._model.computing_all() if self._checks_kernels else nullcontext():
                    held = _first_rows(partials, axis, end)
                self._compare(expected, held, roi)
                self._trust.swept_values = values
                while held:
                    yield held.pop(0)
            elif not self._trust.swept_values:
                self._check_middle(roi, schedule)
        yield from partials

    def _start_of(self, roi: Roi, schedule: Schedule) -> Roi:
        axis = schedule.axis
        part = roi if self._checks_kernels else _middle(roi)
        begin, shape = list(part.begin), list(part.shape)
        # A layer's first part may be short. The one after it has the shape of all the rest.
        begin[axis] = roi.begin[axis]
        shape[axis] = 2 * schedule.cycle_rows if self._checks_kernels else _SIDE
        return Roi(begin, shape).intersect(roi)

    def _check_middle(self, roi: Roi, column: Schedule) -> None:
        """Check a small sweep of its own, for a column whose first rows are blank."""
        middle = _middle(roi)
        if expected := self._plain_passes(middle):
            schedule = self._model.cutter.schedule(middle, column.axis, THINNEST, column.usual)
            self._compare(expected, list(self._model.sweep(schedule, None, lambda: None)), middle)
            self._trust.swept_values = 1

    def _plain_passes(self, roi: Roi) -> list[PartialResult]:
        """Compute a region on tiles, but not those with blank input, which can hide a fault."""
        tilers, cost, partials = (
            self._inference.tilers(),
            self._inference.model.cost,
            list[PartialResult](),
        )
        for tile in cheapest_tiling(tilers, cost, roi, self._memory.voxels).tiles:
            inputs = self._feeder.tiles(self._feeder.read([tile]), [tile])
            if any(x.amin() != x.amax() for x in inputs):
                kept = tile if self._checks_kernels else self._widened(tile)
                results = self._network(inputs)
                partials.append((kept.keep, [r[0][:, *kept.crop].clone() for r in results]))
        return partials

    def _widened(self, tile: Tile) -> Tile:
        """Return the tile, keeping all that it gets right."""
        spans = []
        for tiler, span in zip(self._inference.tilers(), tile.spans, strict=True):
            begin, end = tiler.trusted(span.start + tiler.axis.pad, span.size)
            spans.append(span._replace(keep_from=begin, keep_to=end))
        return Tile(tuple(spans))

    def _compare(
        self, expected: Sequence[PartialResult], partials: Sequence[PartialResult], column: Roi
    ) -> None:
        for index, least in enumerate(self._network.least_scales):
            scale = max(least, *(scale_of(values[index]) for _, values in expected))
            for roi, values in expected:
                shared = roi.intersect(column)
                plain = values[index][:, *slices_of(shared, roi)]
                swept = _assembled(partials, index, shared, plain)
                if difference := disagreement(swept, plain, self._network.tolerance, scale):
                    raise DisagreementError(f"it differs from a plain pass by {difference:.3g}")


def _middle(roi: Roi) -> Roi:
    side = Coordinate((_SIDE,) * 3)
    return Roi(roi.begin + (roi.shape - side) // 2, side).intersect(roi)


def _first_rows(partials: Iterator[PartialResult], axis: int, end: int) -> list[PartialResult]:
    held = []
    for partial in partials:
        held.append(partial)
        if partial[0].end[axis] >= end:
            break
    return held


def _assembled(partials: Sequence[PartialResult], index: int, roi: Roi, like: Tensor) -> Tensor:
    whole = torch.zeros_like(like)
    for own, values in partials:
        if own.intersects(roi):
            part = own.intersect(roi)
            whole[:, *slices_of(part, roi)] = values[index][:, *slices_of(part, own)]
    return whole
