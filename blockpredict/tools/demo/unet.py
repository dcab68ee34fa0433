"""A small 3D U-Net with valid convolutions. Put your own model in its place.

blockpredict needs only a class or function that gives a torch module. It finds out by itself
that this one needs 8 voxels of context on each side, and input sizes that are even.
"""

import torch
from torch import nn


class UNet(nn.Module):
    """Maps (batch, 1, z, y, x) in 0..1 to boundary logits, 16 voxels smaller along each axis."""

    def __init__(self, fmaps: int = 8) -> None:
        super().__init__()
        self.encode = convolutions(1, fmaps)
        self.pool = nn.MaxPool3d(2)
        self.bottom = convolutions(fmaps, 3 * fmaps)
        self.upsample = nn.ConvTranspose3d(3 * fmaps, fmaps, kernel_size=2, stride=2)
        self.decode = convolutions(2 * fmaps, fmaps)
        self.head = nn.Conv3d(fmaps, 1, kernel_size=1)

    def forward(self, raw: torch.Tensor) -> torch.Tensor:
        fine = self.encode(4 * raw - 2)  # centred values train faster
        coarse = self.upsample(self.bottom(self.pool(fine)))
        skip = fine[:, :, 4:-4, 4:-4, 4:-4]  # the part that the coarse path still covers
        logits: torch.Tensor = self.head(self.decode(torch.cat([skip, coarse], dim=1)))
        return logits


def convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv3d(inputs, outputs, kernel_size=3),
        nn.ReLU(),
        nn.Conv3d(outputs, outputs, kernel_size=3),
        nn.ReLU(),
    )
