"""The `Runner` that sweeps, and that turns to tiles where a sweep is wrong, slower or too large."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.feeding import RawInput
from blockpredict.engine.inference import Inference
from blockpredict.engine.predictor import TOO_LARGE
from blockpredict.engine.runner import BeforePass, Passes, Region, TakePiece
from blockpredict.engine.sweep.check import DisagreementError, SweepCheck
from blockpredict.engine.sweep.columns import Columns
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.engine.sweep.operations import LayerError
from blockpredict.engine.sweep.race import Race
from blockpredict.engine.sweep.schedule import Schedule
from blockpredict.engine.tile_runner import TileRunner
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.receptive_field import Tile
from blockpredict.geometry.tiling import cheapest_tiling


class SweepRunner:
    """Sweeps each region in as few columns as the memory of `tiles`' budget allows."""

    def __init__(
        self, inference: Inference, model: SweptModel, check: SweepCheck, tiles: TileRunner
    ) -> None:
        self._inference, self._model, self._check = inference, model, check
        self.note: Callable[[str], None] = lambda _: None  # receives remarks for the user
        self.tiles, self.budget, self._race = tiles, tiles.budget, Race()
        self.streams = True

    def measures_only(self) -> None:
        """Turn off the self-checks, which would spoil a timing."""
        self._check.turn_off()
        self.tiles.measures_only()

    def prepare(self, region: Region) -> Passes:
        room = self.budget.voxels
        columns = self._columns(region.roi, room) if self.streams else None
        if columns is None:
            return self.on_tiles(region)
        rois = [roi for roi in columns.rois if region.wants_any(roi)]
        schedules = [self._model.cutter.schedule(roi, columns.axis, columns.pace) for roi in rois]
        inputs = [self._model.input_of(schedule) for schedule in schedules]
        reads = [own.tile(s.input_box) for own, s in zip(inputs, schedules, strict=True)]
        footprint = math.ceil(columns.peak_values / self._inference.model.cost.values_per_voxel)
        return SweepPasses(self, region, schedules, reads, inputs[0].read(0), footprint, room)

    def on_tiles(self, region: Region) -> Passes:
        slabs = [
            _part(region, roi) for roi in self._inference.slabs(region.roi) if region.wants_any(roi)
        ]
        first = self.tiles.prepare(slabs[0])
        return first if len(slabs) == 1 else TilesBySlab(self, region, slabs[1:], first)

    def use_less_memory(self) -> bool:
        return self.tiles.use_less_memory()

    def run_on_noise(self, roi: Roi) -> list[Tensor]:
        return self.tiles.run_on_noise(roi)

    def run_passes(self, passes: "SweepPasses", take: TakePiece, before_pass: BeforePass) -> None:
        """Sweep a region, unless tiles have their trial or the sweep fails its check."""
        region, start = passes.region, time.perf_counter()
        # A mask would favour tiles, and in the next block perhaps not.
        shape = tuple(region.roi.shape) if region.wanted is None else None
        is_trial = self.streams and shape is not None and self._race.wants_tiles(shape)
        if self.streams and not is_trial and self._swept(passes, take, before_pass):
            self._race.record_sweep(shape, time.perf_counter() - start)
            return
        passes.instead = self.on_tiles(region)
        passes.instead.run(take, before_pass)
        if is_trial and self._race.tiles_won(shape, time.perf_counter() - start):
            self._give_up("tiles are faster here")

    def _swept(self, passes: "SweepPasses", take: TakePiece, before_pass: BeforePass) -> bool:
        """Sweep each column. Return False, with nothing handed over, if the sweep is given up."""
        left = itertools.count(sum(len(schedule.steps) for schedule in passes.schedules) - 1, -1)
        has_begun = False
        try:
            for number, schedule in enumerate(passes.schedules):
                first = None if number else passes.first
                sweep = self._model.sweep(schedule, first, lambda: before_pass(next(left)))
                roi = self._model.cutter.roi_of(schedule.box)
                with contextlib.closing(sweep):
                    for piece in sweep if number else self._check.checked(roi, schedule, sweep):
                        has_begun = True
                        take(*piece)
        except (DisagreementError, LayerError) as error:
            if has_begun or TOO_LARGE.search(str(error)):
                raise
            self._give_up(str(error).splitlines()[0])
        return has_begun

    def _give_up(self, why: str) -> None:
        self.streams = False
        self.note(f"Going on with tiles in place of the sweep: {why}.")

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


@dataclass
class SweepPasses:
    """The `Passes` of a `SweepRunner`: a schedule for each column, and the first slab of input."""

    runner: SweepRunner
    region: Region
    schedules: list[Schedule]
    reads: list[Tile]  # all the input of each column
    first: RawInput
    footprint: int  # of a tile that needs as much memory
    room: int  # the budget for which the columns were chosen
    instead: Passes | None = None  # the tiles that ran in their place

    def run(self, take: TakePiece, before_pass: BeforePass) -> None:
        self.runner.run_passes(self, take, before_pass)

    def with_more_memory(self) -> Passes:
        self.runner.budget.grow_with_free_memory()
        grown = self.runner.budget.voxels > 2 * self.room
        return self.runner.prepare(self.region) if grown and len(self.schedules) > 1 else self

    def with_less_memory(self, note: Callable[[str], None]) -> Passes | None:
        if self.instead:
            return self.instead.with_less_memory(note)
        self.runner.budget.note_free_memory()
        self.runner.budget.lower_below(self.footprint)
        smaller = self.runner.prepare(self.region)
        form = "tiles"
        if isinstance(smaller, SweepPasses):
            form = f"thinner steps in {len(smaller.schedules)} column(s)"
        note(f"The sweep ran out of memory; going on with {form}.")
        return smaller


@dataclass
class TilesBySlab:
    """The `Passes` that cover a region of several slabs with tiles, one slab at a time."""

    runner: SweepRunner
    region: Region
    later: list[Region]
    current: Passes

    def run(self, take: TakePiece, before_pass: BeforePass) -> None:
        while True:
            self.current.run(take, lambda following: before_pass(following + len(self.later)))
            if not self.later:
                return
            self.current = self.runner.tiles.prepare(self.later.pop(0))

    def with_more_memory(self) -> Passes:
        return self

    def with_less_memory(self, note: Callable[[str], None]) -> Passes | None:
        return self.current.with_less_memory(note) and self.runner.on_tiles(self.region)


def _part(region: Region, roi: Roi) -> Region:
    return Region(roi, None if region.wanted is None else region.wanted[slices_of(roi, region.roi)])
