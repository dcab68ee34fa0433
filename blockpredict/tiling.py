"""Covering a region with the tiles that cost least."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Roi

from blockpredict.cost import Cost
from blockpredict.geometry import AxisTiler, Tile, Triple, triple


@dataclass(frozen=True)
class Tiling:
    """Tiles of one shape, so that kernels are chosen and compiled once."""

    tiles: list[Tile]
    shape: Triple
    flops: float

    @property
    def voxels(self) -> int:
        return math.prod(self.shape)

    def only(self, tiles: list[Tile]) -> "Tiling":
        return Tiling(tiles, self.shape, self.flops * len(tiles) / len(self.tiles))


def cheapest_tiling(tilers: Sequence[AxisTiler], cost: Cost, roi: Roi, most_voxels: int) -> Tiling:
    """With tiles of at most `most_voxels` input voxels, or else the least that there are."""
    ranges = list(zip(tilers, roi.begin, roi.end, strict=True))
    options = [tiler.sizes(begin, end) for tiler, begin, end in ranges]
    sizes = np.ix_(*(np.array(list(option), float) for option in options))
    counts = np.ix_(*(np.array(list(option.values()), float) for option in options))
    voxels = sizes[0] * sizes[1] * sizes[2]
    flops = cost.flops(sizes) * counts[0] * counts[1] * counts[2]
    # Among equals, prefer few tiles, and long rows: x is contiguous in memory.
    score = flops * (1 + 1e-3 * (np.log(voxels.max() / voxels) + 1 / sizes[2]))
    score = np.where(voxels <= max(most_voxels, voxels.min()), score, np.inf)
    best = np.unravel_index(score.argmin(), score.shape)
    shape = triple([list(option)[i] for option, i in zip(options, best, strict=True)])
    spans = [t.spans(begin, end, n) for (t, begin, end), n in zip(ranges, shape, strict=True)]
    tiles = [Tile(combination) for combination in itertools.product(*spans)]
    return Tiling(tiles, shape, float(cost.flops(shape)) * len(tiles))


def witness_of(tile: Tile, tilers: Sequence[AxisTiler]) -> Tile | None:
    """Another tile that must agree with this one. None if this one is the whole volume."""
    witness = Tile(tuple(t.witness(span) for t, span in zip(tilers, tile.spans, strict=True)))
    return None if witness == tile else witness


def useful_share(tilers: Sequence[AxisTiler], cost: Cost, roi: Roi, tiling: Tiling) -> float:
    """The model's FLOPs with no context, over those spent."""
    input_voxels = roi.size / math.prod(tiler.axis.scale for tiler in tilers)
    return min(1.0, float(cost.flops_per_voxel * input_voxels / tiling.flops))
