"""The U-Nets of the benchmarks, and random weights for them.

Importing it needs only torch, since the peers load it in their own environments.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

_TRIM = 4  # what a level's two 3x3x3 convolutions take off each axis
_LOGIT_SPREAD = 1.5


class UNet(nn.Module):
    """A valid U-Net, as in connectomics. Level i has `fmaps * factor**i` maps."""

    def __init__(
        self,
        fmaps: int = 12,
        factor: int = 3,
        downsampling: Sequence[Sequence[int]] = ((2, 2, 2), (2, 2, 2)),
        outputs: int = 3,
    ) -> None:
        super().__init__()
        factors = [tuple(level) for level in downsampling]
        widths = [fmaps * factor**level for level in range(len(factors) + 1)]
        self.encoders = nn.ModuleList(_convolutions(*p) for p in itertools.pairwise([1, *widths]))
        self.pools = nn.ModuleList(nn.MaxPool3d(level) for level in factors)
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose3d(widths[i + 1], widths[i], level, stride=level)
            for i, level in enumerate(factors)
        )
        self.decoders = nn.ModuleList(_convolutions(2 * width, width) for width in widths[:-1])
        self.head = nn.Conv3d(fmaps, outputs, 1)
        # For each level, the total downsampling from there to the bottom.
        self.steps = [
            [math.prod(axis) for axis in zip(*factors[i:], strict=True)]
            for i in range(len(factors))
        ]

    def forward(self, raw: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(self.head(self.features(raw)))

    def features(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for level, pool in enumerate(self.pools):
            skips.append(self.encoders[level](x))
            x = pool(skips[-1])
        x = self.encoders[-1](x)
        for level in reversed(range(len(self.pools))):
            x = self.upsamplers[level](x)
            # Outputs that are a multiple of the step let tiles abut on the pooling grid.
            sizes = zip(x.shape[2:], self.steps[level], strict=True)
            shape = [size - (size - _TRIM) % step for size, step in sizes]
            x = torch.cat([_middle(skips.pop(), shape), _middle(x, shape)], dim=1)
            x = self.decoders[level](x)
        return x


def padded_unet(
    fmaps: int,
    factor: int,
    downsampling: Sequence[Sequence[int]],
    outputs: int,
    norm: str = "batch",
) -> nn.Module:
    """Build MONAI's residual U-Net, with a sigmoid after it."""
    from monai.networks import nets

    widths = [fmaps * factor**level for level in range(len(downsampling) + 1)]
    unet = nets.UNet(3, 1, outputs, widths, downsampling, num_res_units=2, norm=norm)
    return nn.Sequential(unet, nn.Sigmoid())


def instance_unet(**arguments: Any) -> nn.Module:
    """Build the same with InstanceNorm, which is MONAI's default."""
    return padded_unet(**arguments, norm="instance")


def _convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, 3), nn.ReLU(), nn.Conv3d(outputs, outputs, 3), nn.ReLU()
    )


def _middle(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    for axis, size in enumerate(shape, start=2):
        x = x.narrow(axis, (x.shape[axis] - size) // 2, size)
    return x


@torch.no_grad()
def randomize(net: UNet, sample: torch.Tensor, seed: int = 0) -> None:
    """Give `net` weights whose outputs spread over most of 0..1 on inputs like `sample`.

    With torch's own initialisation every output is near 0.5. That would compress to nothing,
    and would hide a misplaced tile.
    """
    generator = torch.Generator().manual_seed(seed)
    for layer in net.modules():
        if isinstance(layer, nn.Conv3d):
            layer.weight.normal_(std=math.sqrt(2 / layer.weight[0].numel()), generator=generator)
            layer.bias.zero_()
        elif isinstance(layer, nn.ConvTranspose3d):
            layer.weight.normal_(std=math.sqrt(1 / layer.in_channels), generator=generator)
            layer.bias.zero_()
    first = net.encoders[0][0]
    _standardize(first, sample, spread=1.0)
    _standardize(net.head, net.features(sample), _LOGIT_SPREAD)


@torch.no_grad()
def fit_batch_norms(net: nn.Module, sample: torch.Tensor) -> None:
    """Set the running statistics to those of `sample`, which also spreads the outputs."""
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm3d):
            layer.momentum = 1.0
    net.train()(sample)


def _standardize(layer: nn.Conv3d, sample: torch.Tensor, spread: float) -> None:
    std, mean = torch.std_mean(layer(sample), dim=(0, 2, 3, 4))
    layer.weight *= (spread / std).view(-1, 1, 1, 1, 1)
    layer.bias -= mean * spread / std
