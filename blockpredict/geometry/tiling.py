"""Covering a region with the tiles that cost least."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from funlib.geometry import Roi

from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.cost import Cost
from blockpredict.geometry.receptive_field import AxisTiler, Span, Tile

# Many kernels index with 32 bits, and cuDNN has given wrong values well below 2**31
# (pytorch issues 163539 and 167024).
MOST_ELEMENTS = 2**30 - 1
# Below this, a pass on a CPU is mostly overhead.
MODEST_FOOTPRINT = 2**20
_MODEST_WASTE = 1.06


@dataclass(frozen=True)
class Tiling:
    """The tiles of a region. All have one shape, so that kernels are chosen and compiled once."""

    tiles: list[Tile]
    shape: Triple
    flops: float
    footprint: int  # of one tile; see `Cost.footprint`

    def only(self, tiles: list[Tile]) -> "Tiling":
        return replace(self, tiles=tiles, flops=self.flops * len(tiles) / len(self.tiles))


def cheapest_tiling(tilers: Sequence[AxisTiler], cost: Cost, roi: Roi, most: int) -> Tiling:
    """Return the tiling with the fewest FLOPs within the footprint `most`, or else the smallest."""
    return _best(tilers, cost, roi, most, waste=1)


def modest_tiling(tilers: Sequence[AxisTiler], cost: Cost, roi: Roi, most: int) -> Tiling:
    """Return the smallest tiles that cost nearly as few FLOPs as the cheapest.

    A CPU gains nothing from size itself.
    """
    return _best(tilers, cost, roi, most, _MODEST_WASTE)


def tiling_of_shape(
    tilers: Sequence[AxisTiler], cost: Cost, roi: Roi, shape: Triple
) -> Tiling | None:
    """Cover a region with tiles of this shape. Return None if they are too small for that."""
    for tiler, begin, end, size in zip(tilers, roi.begin, roi.end, shape, strict=True):
        if size < min(tiler.sizes(begin, end)):
            return None
    return _tiling(tilers, cost, roi, shape)


def _best(tilers: Sequence[AxisTiler], cost: Cost, roi: Roi, most: int, waste: float) -> Tiling:
    options = [
        t.sizes(begin, end) for t, begin, end in zip(tilers, roi.begin, roi.end, strict=True)
    ]
    sizes = np.ix_(*(np.array(list(option), float) for option in options))
    counts = np.ix_(*(np.array(list(option.values()), float) for option in options))
    footprint = np.ceil(cost.footprint(sizes))
    fits = (footprint <= most) & (cost.widest(sizes) <= MOST_ELEMENTS)
    flops = cost.flops(sizes) * counts[0] * counts[1] * counts[2]
    flops = np.where(fits if fits.any() else footprint == footprint.min(), flops, np.inf)
    if waste > 1:
        enough = max(footprint[flops <= waste * flops.min()].min(), MODEST_FOOTPRINT)
        flops = np.where(footprint <= enough, flops, np.inf)
    # Among equals, prefer few tiles, and long rows: x is contiguous in memory.
    score = flops * (1 + 1e-3 * (np.log(footprint.max() / footprint) + 4 / sizes[1] + 8 / sizes[2]))
    best = np.unravel_index(score.argmin(), score.shape)
    shape = triple([list(option)[i] for option, i in zip(options, best, strict=True)])
    return _tiling(tilers, cost, roi, shape)


def _tiling(tilers: Sequence[AxisTiler], cost: Cost, roi: Roi, shape: Triple) -> Tiling:
    ranges = zip(tilers, roi.begin, roi.end, shape, strict=True)
    spans = [tiler.spans(begin, end, size) for tiler, begin, end, size in ranges]
    tiles = [Tile(combination) for combination in itertools.product(*spans)]
    flops = float(cost.flops(shape)) * len(tiles)
    return Tiling(tiles, shape, flops, math.ceil(cost.footprint(shape)))


def check_tile_of(tile: Tile, tilers: Sequence[AxisTiler]) -> Tile | None:
    """Return a small, shifted tile that must agree with `tile`. None if the volume has none."""
    check_tile = Tile(tuple(t.check_span(span) for t, span in zip(tilers, tile.spans, strict=True)))
    return None if check_tile == tile else check_tile


def octants_of(tile: Tile, tilers: Sequence[AxisTiler]) -> list[Tile]:
    """Return tiles that cover all that `tile` gets right, halved on each axis that allows it.

    The list is empty if no axis does.
    """
    spans = [_halves(span, tiler) for tiler, span in zip(tilers, tile.spans, strict=True)]
    octants = [Tile(combination) for combination in itertools.product(*spans)]
    return octants if len(octants) > 1 else []


def _halves(span: Span, tiler: AxisTiler) -> list[Span]:
    if tiler.axis.is_fixed:
        return [span]
    begin, end = tiler.trusted(span.start + tiler.axis.pad, span.size)
    smaller = [size for size, count in tiler.sizes(begin, end).items() if count > 1]
    return tiler.spans(begin, end, max(smaller)) if smaller else [span]


def useful_share(tilers: Sequence[AxisTiler], cost: Cost, roi: Roi, tiling: Tiling) -> float:
    """Return the share of a tiling's FLOPs that the model would need if it had no context."""
    input_voxels = roi.size / math.prod(tiler.axis.scale for tiler in tilers)
    return min(1.0, float(cost.flops_per_voxel * input_voxels / tiling.flops))
