"""`model.flips` and `model.planes`: the mean of the model's results on several views of the volume.

Each view has a runner of its own, since a mirrored pass counts its pooling grid from the far end of
the volume. All views of a region are cut from one read of the input.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Coordinate, Roi
from torch import Tensor

from blockpredict.engine.budget import TileBudget
from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.inference import Inference
from blockpredict.engine.mirror_mean import MirrorMean
from blockpredict.engine.runner import BeforePass, Region, TakePiece, counting_on
from blockpredict.engine.sweep.runner import SweepPasses, SweepRunner
from blockpredict.engine.tile_runner import TilePasses, TileRunner
from blockpredict.engine.vectors import along_volume_axes, negated
from blockpredict.engine.view_feeder import ViewFeeder
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.mirroring import mirrored
from blockpredict.geometry.planes import View, inverse, transposed

MakeBudget = Callable[[Inference], TileBudget]
MakeRunner = Callable[[Inference, Feeder, TileBudget], SweepRunner | TileRunner]


class MeanRunner:
    """The `Runner` that averages a runner for each view."""

    streams = False

    def __init__(
        self, inference: Inference, feeder: Feeder, make_budget: MakeBudget, make_runner: MakeRunner
    ) -> None:
        planes = inference.planes
        self._mirroring, self._planes, self._feeder = planes.volume_mirroring, planes, feeder
        self._heads = inference.network_spec.heads
        self._channels = [head.channels for head in self._heads]
        self._lengths = self._mirroring.output_lengths
        self._feeders = {
            view: ViewFeeder(feeder, view, self._mirroring.input_lengths) for view in planes.views
        }
        turned = {order: inference.transposed(order) for order in planes.orders}
        budgets = {order: make_budget(own) for order, own in turned.items()}
        self._runners = {
            view: make_runner(turned[view.order], own, budgets[view.order])
            for view, own in self._feeders.items()
        }
        self.budget = make_budget(inference)  # from which `tune` takes a tile's size
        self.note: Callable[[str], None] = lambda _: None  # receives remarks for the user
        for runner in self._runners.values():
            if isinstance(runner, SweepRunner):
                runner.note = lambda text: self.note(text)

    def measures_only(self) -> None:
        for runner in self._runners.values():
            runner.measures_only()

    def prepare(self, region: Region) -> "MeanPasses":
        each, tiles = {}, []
        for view, runner in self._runners.items():
            passes = runner.prepare(self._in_view(region, view))
            assert isinstance(passes, SweepPasses | TilePasses), "a view has no slabs"
            each[view] = passes
            tiles += self._feeders[view].as_stored(passes.reads)
        return MeanPasses(self, region, each, self._feeder.read(tiles), next(iter(each)))

    def use_less_memory(self) -> bool:
        plain = [runner for view, runner in self._runners.items() if not view.mirror]
        shrunk = [runner.use_less_memory() for runner in plain]  # mirrors share a budget
        return any(shrunk)

    def run_on_noise(self, roi: Roi) -> list[Tensor]:
        view, runner = next(iter(self._runners.items()))
        return runner.run_on_noise(transposed(roi, view.order))

    def run_views(self, passes: "MeanPasses", take: TakePiece, before_pass: BeforePass) -> None:
        """Run the passes of each view, and hand over their mean as one piece."""
        roi = passes.region.roi
        mean = MirrorMean(self._mirroring, self._channels, roi, Roi((0, 0, 0), self._lengths))

        def add(view: View, piece: Roi, values: Sequence[Tensor]) -> None:
            back = inverse(view.order)
            in_model = tuple(back[axis] for axis in view.mirror)
            values = negated(values, self._heads, self._mirroring.vectors, in_model)
            values = along_volume_axes(values, self._heads, self._planes, view.order)
            place = mirrored(transposed(piece, back), view.mirror, self._lengths)
            mean.add(view.mirror, place, [v.permute(0, *(1 + a for a in back)) for v in values])

        for number, (view, own) in enumerate(passes.each.items(), 1):
            passes.latest, self._feeders[view].held = view, passes.raw
            try:
                counting = counting_on(before_pass, len(passes.each) - number)
                own.run(functools.partial(add, view), counting)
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
        return Region(transposed(mirrored(needed, view.mirror, self._lengths), view.order), wanted)


@dataclass
class MeanPasses:
    """The `Passes` of a `MeanRunner`: those of each view, with one input."""

    runner: MeanRunner
    region: Region
    each: dict[View, SweepPasses | TilePasses]
    raw: RawInput
    latest: View  # the one that was started last

    def run(self, take: TakePiece, before_pass: BeforePass) -> None:
        self.runner.run_views(self, take, before_pass)

    def with_more_memory(self) -> "MeanPasses":
        same = [own.with_more_memory() is own for own in self.each.values()]
        return self if all(same) else self.runner.prepare(self.region)

    def with_less_memory(self, note: Callable[[str], None]) -> "MeanPasses | None":
        can_shrink = self.each[self.latest].with_less_memory(note)
        return self.runner.prepare(self.region) if can_shrink else None
