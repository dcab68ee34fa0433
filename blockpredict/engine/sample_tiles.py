"""Choosing the sample tiles on which a model is calibrated.

The choice depends on the voxels, the ROI and the mask alone. Places are tried in one spread order,
and the tiles that lie most within the mask, and are least blank, are kept.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from funlib.geometry import Roi
from torch import Tensor
from torch.nn.functional import adaptive_max_pool3d

from blockpredict.engine.feeding import Feeder, as_fed
from blockpredict.engine.inference import Inference
from blockpredict.engine.transfer import Transfer
from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import Triple
from blockpredict.geometry.planes import in_order, inverse
from blockpredict.geometry.receptive_field import Span, Tile
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.sampling import grid_of, spread_cells
from blockpredict.volumes.volume import Volume

_LEAST_TILES, _MOST_TILES, _SAMPLE_VOXELS = 16, 64, 2**22
_FULL = 0.9  # a tile with this share of usable voxels is as good as any
_NEARLY_AS_FULL = 0.75  # of the fullest tile's share
_TRIES_FOR_EACH = 8  # once any usable tile is found
_MOST_TRIES, _MOST_TRIED_VOXELS = 2**14, 2**34
_MOST_CELLS, _MOST_MASK_BYTES = 2**24, 2**30  # up to which the whole mask is looked at
_ROUNDING = 1e-5  # resampling leaves ripples of this relative size on a constant


@dataclass(frozen=True)
class Sample:
    """Tiles as the model is fed them: for each input, float32 (1, channel, z, y, x) on the CPU.

    They are all blank if the whole input is.
    """

    tiles: list[list[Tensor]]

    @property
    def digest(self) -> str:
        hashed = xxhash.xxh3_64()
        for tensor in itertools.chain(*self.tiles):
            hashed.update(tensor.numpy().tobytes())
        return hashed.hexdigest()


def sample_tiles(inference: Inference, volumes: Sequence[Volume], mask: Mask | None) -> Sample:
    """Return tiles of the model's `sample_shape`, as many for each of its planes."""
    shape, orders = inference.model.sample_shape, inference.planes.orders
    assert shape
    count = min(max(_SAMPLE_VOXELS // math.prod(shape), _LEAST_TILES), _MOST_TILES)
    transfer = Transfer(torch.device("cpu"))
    feeder = Feeder(inference.on_model_grid, as_fed(inference, volumes), transfer)
    tiles = []
    for order in orders:
        places = _Places(inference, mask, in_order(shape, inverse(order)))
        for tile in _fullest(places, feeder, math.ceil(count / len(orders))):
            inputs = feeder.tiles(feeder.read([tile]), [tile])
            tiles.append([x.permute(0, 1, *(2 + a for a in order)).contiguous() for x in inputs])
    return Sample(tiles)


class _Places:
    """A grid of cells on the ROI, each of about the output voxels under one tile."""

    def __init__(self, inference: Inference, mask: Mask | None, shape: Triple) -> None:
        self._inference, self._mask, self._shape = inference, mask, shape
        self._frame, self._framed = inference.frame, inference.framed
        self._lengths = inference.on_model_grid.input_shape
        self._roi = inference.roi
        if self._frame:
            inside = self._roi.intersect(self._frame.box)
            self._roi = self._frame.box if inside.empty else inside
        self._under = self._input_under(self._roi)
        back = inverse(self._frame.how.order) if self._frame else (0, 1, 2)
        rows = zip(self._roi.shape, in_order(shape, back), in_order(self._under.shape, back))  # noqa: B905
        self._cell = [min(n, max(1, round(n * side / under))) for n, side, under in rows]
        self._counts = grid_of(self._roi.shape, self._cell)
        most = min(_MOST_TRIES, max(_MOST_TILES, _MOST_TRIED_VOXELS // math.prod(shape)))
        cells = spread_cells(self._counts, 4 * _MOST_TRIES)
        if is_listed := math.prod(self._counts) <= _MOST_CELLS:
            wanted = np.ones(math.prod(self._counts), bool)
            if mask and mask.bytes_under(self._roi) <= _MOST_MASK_BYTES:
                wanted = mask.occupied_blocks(self._roi, self._cell).ravel()
            cells = cells[wanted[cells]]
            wanted[cells] = False
            cells = np.concatenate([cells, np.flatnonzero(wanted)])
        self.are_all = is_listed and len(cells) <= most  # whether they cover the ROI and mask
        self._cells = cells[:most]

    def __iter__(self) -> Iterator[tuple[Tile, float]]:
        """Yield each tile that touches the mask, with its share inside it."""
        for number in self._cells:
            corner = np.multiply(np.unravel_index(number, self._counts), self._cell)
            corner = np.minimum(corner, np.subtract(self._roi.shape, self._cell))
            cell = Roi(corner, self._cell) + self._roi.begin
            if share := float(self._mask.read(cell).mean()) if self._mask else 1.0:
                yield self._tile_on(cell), share

    def middle(self) -> Tile:
        return self._tile_on(self._roi)

    def _tile_on(self, cell: Roi) -> Tile:
        """Centre a tile on a cell. Move it into the ROI, or else the volume, where it fits."""
        under, spans = self._input_under(cell), []
        for axis, side in enumerate(self._shape):
            low, high = self._under.begin[axis], self._under.end[axis]
            if high - low < side:
                low, high = 0, self._lengths[axis]
            start = (under.begin[axis] + under.end[axis] - side) // 2
            start = min(max(start, low), high - side) if high >= side else (high - side) // 2
            spans.append(Span(start, side, 0, 0, 0))
        return Tile(tuple(spans))

    def _input_under(self, roi: Roi) -> Roi:
        made = self._framed.computed_for(self._frame.from_output(roi) if self._frame else roi)
        scales = [axis.scale for axis in self._inference.model.axes]
        begin = [math.floor(n / scale) for n, scale in zip(made.begin, scales, strict=True)]
        end = [math.ceil(n / scale) for n, scale in zip(made.end, scales, strict=True)]
        return Roi(begin, np.subtract(np.minimum(end, self._lengths), begin))


def _fullest(places: _Places, feeder: Feeder, count: int) -> list[Tile]:
    """Return at most `count` of the tiles with the largest shares of usable voxels."""
    found: list[tuple[Tile, float]] = []
    blank = None
    for tried, (tile, inside) in enumerate(places, 1):
        raw = [tensor.float() for tensor in feeder.read([tile]).tensors]
        if all(tensor.isfinite().all() for tensor in raw):
            if share := min(inside, _varying_share(raw)):
                found.append((tile, share))
            blank = blank or tile
        is_enough = sum(share >= _FULL for _, share in found) >= count
        if is_enough or (found and tried >= _TRIES_FOR_EACH * count):
            break
    if found:
        least = _NEARLY_AS_FULL * max(share for _, share in found)
        ranked = sorted(found, key=lambda each: -min(each[1], _FULL))
        return [tile for tile, share in ranked[:count] if share >= least]
    if not places.are_all:
        raise StopRunError(
            "The model can't be calibrated: every sample tile is blank or outside the mask. "
            "Set a roi, or a coarse mask, around what the input shows."
        )
    return [blank or places.middle()]


def _varying_share(tensors: Sequence[Tensor]) -> float:
    """Return the share of a tile's parts, up to 4 along each axis, that are not of one value."""
    values = torch.cat(list(tensors))
    parts = [min(4, max(1, side // 4)) for side in values.shape[1:]]
    high, low = adaptive_max_pool3d(values, parts), -adaptive_max_pool3d(-values, parts)
    return float((high - low > _ROUNDING * high.abs()).any(0).float().mean())
