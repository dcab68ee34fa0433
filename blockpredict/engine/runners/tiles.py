"""Running a model on a region in tiles: separate forward passes, each with its own context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from funlib.geometry import Roi
from torch import Tensor

from blockpredict.engine.checks import SelfCheck
from blockpredict.engine.feeding import Feeder, RawInput
from blockpredict.engine.inference import Inference
from blockpredict.engine.memory import Demand, Memory
from blockpredict.engine.network import Network
from blockpredict.engine.runners.blank_tiles import BlankTiles
from blockpredict.engine.runners.interface import BeforePass, Region, TakePartial
from blockpredict.engine.runners.tile_choice import TileChooser
from blockpredict.geometry.blocks import ceil_div
from blockpredict.geometry.receptive_field import Tile
from blockpredict.geometry.tiling import MODEST_FOOTPRINT, MOST_ELEMENTS, Tiling, tiling_of_shape

_LARGEST_BATCH = 64
# By the model's axes. A larger batch of 3D tiles takes more memory, and no less time.
_CPU_BATCH_FOOTPRINT = {2: MODEST_FOOTPRINT, 3: 2**17}

# Takes a tile, and the kept part of its result for each output. See `TakePartial`.
TakeTile = Callable[[Tile, Sequence[Tensor]], None]


class TileRunner:
    """The `Runner` that cuts each region into the tiles that memory allows."""

    streams = False

    def __init__(
        self,
        inference: Inference,
        network: Network,
        feeder: Feeder,
        memory: Memory,
        chooser: TileChooser,
    ) -> None:
        self._inference, self._network, self._feeder = inference, network, feeder
        self._memory, self._chooser = memory, chooser
        self._check, self._run = SelfCheck(inference, network, feeder), BlankTiles(network)

    def prepare(self, region: Region) -> "TilePasses":
        room = self._memory.voxels
        tiling = self._chooser.tiling(region.roi, room)
        if region.wanted is not None:
            tiling = tiling.only([tile for tile in tiling.tiles if region.wants_any(tile.keep)])
        return TilePasses(self, region, tiling, self._feeder.read(tiling.tiles), room)

    def tiling_like(self, part: Roi, roi: Roi) -> Tiling:
        """Cover a region with the tiles that suit a part of it."""
        shape = self._chooser.tiling(part, self._memory.voxels).shape
        tiling = tiling_of_shape(self._inference.tilers(), self._inference.model.cost, roi, shape)
        assert tiling
        return tiling

    def passes_of(self, region: Region, tiling: Tiling) -> "TilePasses":
        """Read the input of tiles that were chosen beforehand."""
        raw = self._feeder.read(tiling.tiles)
        return TilePasses(self, region, tiling, raw, self._memory.voxels)

    def run_tiles(self, passes: "TilePasses", take: TakeTile, before_pass: BeforePass) -> None:
        """Run the tiles batch by batch, and hand them over in their order."""
        tiling = passes.tiling
        batches = self._batches(tiling)
        size = len(batches[0])
        name = f"{'tiles' if size == 1 else f'batches of {size} tiles'} of {list(tiling.shape)}"
        is_least = size == 1 and tiling.footprint > passes.room
        self._memory.starting(Demand(name, size * tiling.footprint, is_least))
        for number, tiles in enumerate(batches):
            before_pass(len(batches) - 1 - number)
            with self._network.tuned():
                results = self._run(self._feeder.tiles(passes.raw, tiles))
            for index, tile in enumerate(tiles):
                is_middle = (number, index) == (len(batches) // 2, 0)
                self._check.check_model(tile, [result[index] for result in results], is_middle)
            self._check.check_kernels(passes.raw, tiles, results)
            for index, tile in enumerate(tiles):
                take(tile, [result[index][:, *tile.crop] for result in results])
            del results  # before the next pass needs the memory

    def _batches(self, tiling: Tiling) -> list[list[Tile]]:
        """Group the tiles into batches, in few sizes."""
        tiles, size = tiling.tiles, 1
        if self._network.takes_batches:
            room = self._memory.voxels
            if self._network.device.type == "cpu":
                room = min(room, _CPU_BATCH_FOOTPRINT[self._inference.model.ndim])
            indexable = int(MOST_ELEMENTS / self._inference.model.cost.widest(tiling.shape))
            size = max(1, min(room // tiling.footprint, indexable, _LARGEST_BATCH))
            if self._network.device.type == "cuda":
                return _in_powers_of_two(tiles, size)
            size = ceil_div(len(tiles), ceil_div(len(tiles), size))
        return [tiles[start : start + size] for start in range(0, len(tiles), size)]


def _in_powers_of_two(tiles: list[Tile], most: int) -> list[list[Tile]]:
    """Split tiles into batches whose sizes recur, since cuDNN searches for kernels at each size."""
    batches, start = [], 0
    while start < len(tiles):
        size = 1 << (min(most, len(tiles) - start).bit_length() - 1)
        batches.append(tiles[start : start + size])
        start += size
    return batches


@dataclass(frozen=True)
class TilePasses:
    """The `Passes` of a `TileRunner`: one region's tiles, with their input on the device."""

    runner: TileRunner
    region: Region
    tiling: Tiling
    raw: RawInput
    room: int  # the budget for which the tiles were chosen

    @property
    def reads(self) -> list[Tile]:
        return self.tiling.tiles

    def __call__(self, take: TakePartial, before_pass: BeforePass) -> None:
        self.runner.run_tiles(self, lambda tile, kept: take(tile.keep, kept), before_pass)
