"""`model.flips` for a local model: each pass is over the whole mirrored volume.

A mirrored pass counts its pooling grid from the far end of the volume, so it has tiles of its own.
All passes over a region take their tiles from one read of the input.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.budget import TileBudget
from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.mirror_mean import MirrorMean, flipped
from blockpredict.engine.network import Network
from blockpredict.engine.runner import BeforePass, Region, TakePiece
from blockpredict.engine.tile_runner import TilePasses, TileRunner
from blockpredict.plans.geometry import Tile, Triple
from blockpredict.plans.mirroring import Mirror, mirrored
from blockpredict.plans.plan import Plan
from blockpredict.plans.tiling import Tiling


class MirroredFeeder(Feeder):
    """Feeds tiles of the mirrored volume. What it reads is not mirrored, so passes can share it."""

    def __init__(self, feeder: Feeder, mirror: Mirror, lengths: Triple) -> None:
        self._plain, self._mirror, self._lengths = feeder, mirror, lengths

    def read(self, tiles: Sequence[Tile]) -> RawInput:
        return self._plain.read(self.unmirrored(tiles))

    def tiles(self, raw: RawInput, tiles: Sequence[Tile]) -> list[Tensor]:
        batches = self._plain.tiles(raw, self.unmirrored(tiles))
        return [flipped(batch, self._mirror) for batch in batches] if self._mirror else batches

    def unmirrored(self, tiles: Sequence[Tile]) -> list[Tile]:
        """Return tiles that read the same voxels from the volume as it is stored."""
        moved = []
        for tile in tiles:
            begin = mirrored(tile.read, self._mirror, self._lengths).begin
            starts = zip(tile.spans, begin, strict=True)
            moved.append(Tile(tuple(span._replace(start=start) for span, start in starts)))
        return moved


class MirroredRunner:
    """The `Runner` that averages a `TileRunner` for each mirror image of the volume."""

    streams = False

    def __init__(self, plan: Plan, network: Network, feeder: Feeder, budget: TileBudget) -> None:
        self._mirroring, self._feeder, self.budget = plan.mirroring, feeder, budget
        self._channels = [output.channels for output in plan.outputs]
        self._lengths = self._mirroring.output_lengths
        self._feeders = {
            mirror: MirroredFeeder(feeder, mirror, self._mirroring.input_lengths)
            for mirror in self._mirroring.mirrors
        }
        self._runners = {
            mirror: TileRunner(plan, network, own, budget) for mirror, own in self._feeders.items()
        }

    def measures_only(self) -> None:
        for runner in self._runners.values():
            runner.measures_only()

    def prepare(self, region: Region) -> "MirroredPasses":
        room = self.budget.voxels
        chosen = {mirror: self._tiling(region, mirror) for mirror in self._runners}
        read = [self._feeders[m].unmirrored(tiling.tiles) for m, (_, tiling, _) in chosen.items()]
        raw = self._feeder.read([tile for tiles in read for tile in tiles])
        each = {
            mirror: TilePasses(self._runners[mirror], Region(roi), tiling, raw, size_index, room)
            for mirror, (roi, tiling, size_index) in chosen.items()
        }
        return MirroredPasses(self, region, each)

    def use_less_memory(self) -> bool:
        return self._runners[()].use_less_memory()

    def run_on_noise(self, roi: Roi) -> list[Tensor]:
        return self._runners[()].run_on_noise(roi)

    def run_mirrors(
        self, passes: "MirroredPasses", take: TakePiece, before_pass: BeforePass
    ) -> None:
        """Run the tiles of each mirror image, and hand over their mean as one piece."""
        roi = passes.region.roi
        mean = MirrorMean(self._mirroring, self._channels, roi, Roi((0, 0, 0), self._lengths))
        left = sum(len(own.runner.batches(own.tiling)) for own in passes.each.values())

        def add(mirror: Mirror, piece: Roi, values: Sequence[Tensor]) -> None:
            mean.add(mirror, mirrored(piece, mirror, self._lengths), values)

        def count_down(_: int) -> None:
            nonlocal left
            left -= 1
            before_pass(max(0, left))

        for mirror, own in passes.each.items():
            own.run(functools.partial(add, mirror), count_down)
        take(roi, mean.finish())

    def _tiling(self, region: Region, mirror: Mirror) -> tuple[Roi, Tiling, int]:
        """Return what a pass must cover of the mirrored volume, its tiles, and their size index."""
        needed = self._mirroring.needed(region.roi, mirror)
        roi = mirrored(needed, mirror, self._lengths)
        tiling, size_index = self.budget.tiling(roi)
        if region.wanted is not None:
            # Affinities shift, so a tile may serve wanted voxels that lie beside it.
            reach = [
                max(abs(o[i]) for o in (*self._mirroring.offsets, (0, 0, 0))) for i in range(3)
            ]

            def is_wanted(tile: Tile) -> bool:
                near = mirrored(tile.keep, mirror, self._lengths).grow(tuple(reach), tuple(reach))
                part = near.intersect(region.roi)
                return not part.empty and region.wants_any(part)

            tiling = tiling.only(list(filter(is_wanted, tiling.tiles)))
        return roi, tiling, size_index


@dataclass(frozen=True)
class MirroredPasses:
    """The `Passes` of a `MirroredRunner`: the tiles of each mirror image, with one input."""

    runner: MirroredRunner
    region: Region
    each: dict[Mirror, TilePasses]

    def run(self, take: TakePiece, before_pass: BeforePass) -> None:
        self.runner.run_mirrors(self, take, before_pass)

    def with_more_memory(self) -> "MirroredPasses":
        plain = self.each[()]
        return self if plain.with_more_memory() is plain else self.runner.prepare(self.region)

    def with_less_memory(self, note: Callable[[str], None]) -> "MirroredPasses | None":
        largest = max(self.each.values(), key=lambda own: own.tiling.footprint)
        return self.runner.prepare(self.region) if largest.with_less_memory(note) else None
