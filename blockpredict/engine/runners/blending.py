"""Averaging overlapping tiles by Gaussian weights, as MONAI's sliding window or nnU-Net's does."""

from collections.abc import Sequence

import torch
from funlib.geometry import Roi
from torch import Tensor
from torch.nn.functional import interpolate

from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.receptive_field import Tile

_SIGMA = 0.125  # of the tile
_LEAST_WEIGHT = 1e-3
_NNUNET_PEAK = 10


def gaussian_weights(
    shape: Sequence[int], output_shape: Sequence[int], ndim: int, device: torch.device
) -> Tensor:
    """Return the weight of each voxel of a tile's output. A 2D model's sections weigh alike.

    The weights are made in `shape`, the output's extent in input voxels, and then resized.
    """
    weights = torch.ones(shape, device=device)
    for axis in range(3 - ndim, 3):
        distance = torch.arange(shape[axis], device=device) - (shape[axis] - 1) / 2
        bell = torch.exp(-(distance**2) / (2 * (_SIGMA * shape[axis]) ** 2))
        weights *= bell.view([-1 if other == axis else 1 for other in range(3)])
    weights = weights.clamp_(min=_LEAST_WEIGHT)[None, None]
    return interpolate(weights, tuple(output_shape), mode="nearest-exact")[0, 0]


def nnunet_weights(shape: Sequence[int], ndim: int, device: torch.device) -> Tensor:
    """Return nnU-Net's weights. They peak on a voxel, and are rounded to float16 but never to 0."""
    weights = torch.tensor(_NNUNET_PEAK, dtype=torch.float64)
    for size in shape[-ndim:]:
        distance = torch.arange(size, dtype=torch.float64) - size // 2
        weights = weights[..., None] * torch.exp(-(distance**2) / (2 * (_SIGMA * size) ** 2))
    weights = weights.half().float()
    return weights.clamp_(min=weights[weights > 0].min()).to(device).expand(*shape)


class Blender:
    """Sums the weighted results of overlapping tiles over one region."""

    def __init__(self, roi: Roi, channels: Sequence[int], weights: Tensor) -> None:
        self._roi, self._weights = roi, weights
        self._sums = [weights.new_zeros((count, *roi.shape)) for count in channels]
        self._total = weights.new_zeros(tuple(roi.shape))

    def add(self, tile: Tile, kept: Sequence[Tensor]) -> None:
        place, weights = slices_of(tile.keep, self._roi), self._weights[tile.crop]
        self._total[place] += weights
        for total, values in zip(self._sums, kept, strict=True):
            total[:, *place].addcmul_(values, weights)

    def finish(self) -> list[Tensor]:
        """Return each output's mean. It is NaN where no tile was added: only outside the mask."""
        return [total.div_(self._total) for total in self._sums]
