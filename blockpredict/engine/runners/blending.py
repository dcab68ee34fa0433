"""Averaging overlapping tiles with the weights of MONAI's sliding window, nnU-Net or Cellpose."""

import bisect
import functools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from funlib.geometry import Roi
from torch import Tensor
from torch.nn.functional import interpolate

from blockpredict.engine.runners.interface import TakePartial, bands
from blockpredict.geometry.blocks import Triple, slices_of
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.geometry.receptive_field import Tile

_SIGMA = 0.125  # of the tile
_LEAST_WEIGHT = 1e-3
_NNUNET_PEAK = 10
_TAPER_SIDE, _TAPER_EDGE, _TAPER_SLOPE = 224, 20, 7.5  # in pixels


def window_weights(model: ModelInfo, device: torch.device, tile_shape: Triple) -> Tensor:
    """Return the weight of each voxel of a tile's output. A 2D model's sections weigh alike."""
    shape = [axis.output_size(n) for axis, n in zip(model.axes, tile_shape, strict=True)]
    if model.axes[-1].tapers:
        return _cellpose_weights(shape, device)
    if model.axes[-1].spreads:
        return _nnunet_weights(shape, model.ndim, device)
    extent = [int(n / axis.scale) or 1 for axis, n in zip(model.axes, shape, strict=True)]
    return _monai_weights(extent, shape, model.ndim, device)


def _monai_weights(
    shape: Sequence[int], output_shape: Sequence[int], ndim: int, device: torch.device
) -> Tensor:
    """Return MONAI's weights: made in `shape`, the output's extent in input voxels, and resized."""
    weights = torch.ones(shape, device=device)
    for axis in range(3 - ndim, 3):
        distance = torch.arange(shape[axis], device=device) - (shape[axis] - 1) / 2
        bell = torch.exp(-(distance**2) / (2 * (_SIGMA * shape[axis]) ** 2))
        weights *= bell.view([-1 if other == axis else 1 for other in range(3)])
    weights = weights.clamp_(min=_LEAST_WEIGHT)[None, None]
    return interpolate(weights, tuple(output_shape), mode="nearest-exact")[0, 0]


def _nnunet_weights(shape: Sequence[int], ndim: int, device: torch.device) -> Tensor:
    """Return nnU-Net's weights. They peak on a voxel, and are rounded to float16 but never to 0."""
    weights = torch.tensor(_NNUNET_PEAK, dtype=torch.float64)
    for size in shape[-ndim:]:
        distance = torch.arange(size, dtype=torch.float64) - size // 2
        weights = weights[..., None] * torch.exp(-(distance**2) / (2 * (_SIGMA * size) ** 2))
    weights = weights.half().float()
    return weights.clamp_(min=weights[weights > 0].min()).to(device).expand(*shape)


def _cellpose_weights(shape: Sequence[int], device: torch.device) -> Tensor:
    """Return Cellpose's weights: a plateau with soft edges. A small window gets its middle."""
    half = max(_TAPER_SIDE, *shape[1:]) / 2
    distances = ((torch.arange(size) - (size - 1) / 2).abs() for size in shape[1:])
    rows, columns = (torch.sigmoid((half - _TAPER_EDGE - d) / _TAPER_SLOPE) for d in distances)
    return torch.outer(rows, columns).to(device).expand(*shape)


class Direction(NamedTuple):
    """The way in which windows follow each other along one axis."""

    axis: int
    is_backward: bool

    def rows(self, roi: Roi) -> tuple[int, int]:
        """Return where a box begins and ends, in numbers that grow in this direction."""
        begin, end = roi.begin[self.axis], roi.end[self.axis]
        return (-end, -begin) if self.is_backward else (begin, end)

    def with_rows(self, roi: Roi, begin: int, end: int) -> Roi:
        offset, shape = list(roi.begin), list(roi.shape)
        offset[self.axis], shape[self.axis] = -end if self.is_backward else begin, end - begin
        return Roi(offset, shape)


@dataclass
class _Layer:
    """Rows of the sums, in which no window and no slab begins or ends."""

    roi: Roi
    sums: list[Tensor]  # for each output
    weights: Tensor | None  # their sum; None once `sums` are means


class Blender:
    """Sums weighted windows over consecutive slabs, which may share some rows.

    Windows come in order along the direction. Rows are handed over as soon as no later window
    reaches them, so the sums are only as thick as one window.
    """

    def __init__(
        self, slabs: Sequence[Roi], tiles: Iterable[Tile], direction: Direction, weights: Tensor
    ) -> None:
        self._slabs, self._direction, self._weights = slabs, direction, weights
        self._box = functools.reduce(Roi.union, slabs)
        one_of_each = {tile.spans[direction.axis]: tile for tile in tiles}.values()
        rois = [*slabs, *(tile.keep for tile in one_of_each)]
        self._cuts = sorted({row for roi in rois for row in direction.rows(roi)})
        self._needed = {layer for slab in slabs for layer in self._layers_of(slab)}
        self._layers: dict[int, _Layer] = {}

    def start_slab(self, number: int) -> None:
        """Have `hand_over` give the rows of this slab."""
        self._slab, *following = self._slabs[number : number + 2]
        self._due = deque(self._layers_of(self._slab))
        self._shared = self._layers_of(following[0]) if following else range(0)

    def add(self, tile: Tile, kept: Sequence[Tensor]) -> None:
        keep, weights = tile.keep, self._weights[tile.crop]
        # Not `addcmul_`, which may round once or twice, by a voxel's place in the tensor.
        weighted = [values * weights for values in kept]
        for index in filter(self._needed.__contains__, self._layers_of(keep)):
            layer = self._layers.get(index) or self._open(index, kept)
            assert layer.weights is not None
            part = keep.intersect(layer.roi)
            place, source = slices_of(part, layer.roi), slices_of(part, keep)
            layer.weights[place].add_(weights[source])
            for total, values in zip(layer.sums, weighted, strict=True):
                total[:, *place].add_(values[:, *source])

    def hand_over(self, take: TakePartial, before: Tile | None = None) -> None:
        """Hand over the slab's means up to where a window begins, or else all that are left.

        They are NaN where no window was added, which is only outside the mask.
        """
        stop = self._layers_of(before.keep).start if before else len(self._cuts)
        while self._due and self._due[0] < stop:
            index = self._due.popleft()
            if index in self._layers:
                self._hand_over(self._layers[index], take)
                if index not in self._shared:
                    del self._layers[index]

    def _hand_over(self, layer: _Layer, take: TakePartial) -> None:
        if layer.weights is not None:
            for total in layer.sums:
                total.div_(layer.weights)
            layer.weights = None
        for band in bands(layer.roi.intersect(self._slab), sum(map(len, layer.sums))):
            take(band, [mean[:, *slices_of(band, layer.roi)] for mean in layer.sums])

    def _layers_of(self, roi: Roi) -> range:
        return range(*(bisect.bisect_left(self._cuts, row) for row in self._direction.rows(roi)))

    def _open(self, index: int, like: Sequence[Tensor]) -> _Layer:
        roi = self._direction.with_rows(self._box, *self._cuts[index : index + 2])
        sums = [self._weights.new_zeros((len(values), *roi.shape)) for values in like]
        self._layers[index] = _Layer(roi, sums, self._weights.new_zeros(tuple(roi.shape)))
        return self._layers[index]
