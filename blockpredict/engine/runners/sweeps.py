"""The `Runner` that sweeps, and that turns to tiles where a sweep is wrong or too large."""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass

from funlib.geometry import Roi

from blockpredict.engine.feeding import RawInput
from blockpredict.engine.inference import Inference
from blockpredict.engine.memory import Demand, Memory, Note, is_too_large
from blockpredict.engine.runners.interface import (
    BeforePass,
    Passes,
    Region,
    TakePartial,
    counting_on,
)
from blockpredict.engine.runners.tiles import TileRunner
from blockpredict.engine.sweep.check import DisagreementError, SweepCheck
from blockpredict.engine.sweep.columns import Columns
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.engine.sweep.operations import LayerError
from blockpredict.engine.sweep.schedule import Schedule
from blockpredict.geometry.receptive_field import Tile
from blockpredict.geometry.tiling import cheapest_tiling


class SweepRunner:
    """Sweeps each region in as few columns as memory allows."""

    def __init__(
        self,
        inference: Inference,
        model: SweptModel,
        check: SweepCheck,
        tiles: TileRunner,
        memory: Memory,
        note: Note,
    ) -> None:
        self._inference, self._model, self._check = inference, model, check
        self._tiles, self._memory, self._note = tiles, memory, note
        self.streams = True

    def prepare(self, region: Region) -> Passes:
        columns = self._columns(region.roi, self._memory.voxels) if self.streams else None
        if columns is None:
            return self._on_tiles(region)
        rois = [roi for roi in columns.rois if region.wants_any(roi)]
        schedules = [
            self._model.cutter.schedule(roi, columns.axis, columns.step_size, columns.usual)
            for roi in rois
        ]
        inputs = [self._model.input_of(schedule) for schedule in schedules]
        reads = [own.tile(s.input_box) for own, s in zip(inputs, schedules, strict=True)]
        footprint = math.ceil(columns.peak_values / self._inference.model.cost.values_per_voxel)
        return SweepPasses(self, region, schedules, reads, inputs[0].read(0), footprint)

    def _on_tiles(self, region: Region) -> Passes:
        """Return passes that cover a region with tiles, and read one slab at a time."""
        rois = filter(region.wants_any, self._inference.slabs(region.roi))
        first, *later = (region.part(roi) for roi in rois)
        passes = self._tiles.prepare(first)
        return functools.partial(self._run_slabs, passes, later) if later else passes

    def _run_slabs(
        self, first: Passes, later: list[Region], take: TakePartial, before_pass: BeforePass
    ) -> None:
        first(take, counting_on(before_pass, len(later)))
        for number, slab in enumerate(later, 1):
            self._tiles.prepare(slab)(take, counting_on(before_pass, len(later) - number))

    def run_passes(self, passes: "SweepPasses", take: TakePartial, before_pass: BeforePass) -> None:
        """Sweep a region, unless the sweep fails its check."""
        if not (self.streams and self._swept(passes, take, before_pass)):
            self._on_tiles(passes.region)(take, before_pass)

    def _swept(self, passes: "SweepPasses", take: TakePartial, before_pass: BeforePass) -> bool:
        """Sweep each column. Return False, with nothing handed over, if the sweep is given up."""
        steps = sum(len(schedule.steps) for schedule in passes.schedules)
        name = f"a sweep of {len(passes.schedules)} column(s) in {steps} step(s)"
        self._memory.starting(Demand(name, passes.footprint))
        left, has_begun = itertools.count(steps - 1, -1), False
        try:
            for number, schedule in enumerate(passes.schedules):
                first = None if number else passes.first
                sweep = self._model.sweep(schedule, first, lambda: before_pass(next(left)))
                roi = self._model.cutter.roi_of(schedule.box)
                with contextlib.closing(sweep):
                    for partial in sweep if number else self._check.checked(roi, schedule, sweep):
                        has_begun = True
                        take(*partial)
        except (DisagreementError, LayerError) as error:
            if has_begun or is_too_large(error):
                raise
            self.streams, why = False, str(error).splitlines()[0]
            self._note(f"Going on with tiles in place of the sweep: {why}.")
        return has_begun

    def _columns(self, roi: Roi, room: int) -> Columns | None:
        """Return the columns that fit, unless they would take more arithmetic than tiles."""
        inference = self._inference
        columns = self._model.cutter.cut(roi, room * inference.model.cost.values_per_voxel)
        if columns and len(columns.rois) > 1:
            slab = inference.slabs(roi)[0]
            tiling = cheapest_tiling(inference.tilers(), inference.model.cost, slab, room)
            if columns.flops / roi.size > tiling.flops / slab.size:
                return None
        return columns


@dataclass(frozen=True)
class SweepPasses:
    """The `Passes` of a `SweepRunner`: a schedule for each column, and the first slab of input."""

    runner: SweepRunner
    region: Region
    schedules: list[Schedule]
    reads: list[Tile]  # all the input of each column
    first: RawInput
    footprint: int  # of a tile that needs as much memory

    def __call__(self, take: TakePartial, before_pass: BeforePass) -> None:
        self.runner.run_passes(self, take, before_pass)
