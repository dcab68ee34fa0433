"""Small nets with fixed weights. This file also serves as a `model.factory`."""

import torch
from torch import nn


def seeded(build, seed=0):
    """With weights large enough that a misplaced voxel shows."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        net = build()
        for parameter in net.parameters():
            if parameter.ndim > 1:
                nn.init.kaiming_normal_(parameter)
    return net.eval()


class UNet(nn.Module):
    """One level for each entry of `pooling`. With `padded`, the output is as large as the input."""

    def __init__(self, pooling, kernel, padded, inputs, outputs, maps=3):
        super().__init__()
        padding = "same" if padded else 0
        self.before = nn.Conv3d(inputs, maps, kernel, padding=padding)
        self.pooling = tuple(pooling[0]) if pooling else None
        if pooling:
            self.below = UNet(pooling[1:], kernel, padded, maps, maps)
            self.up = nn.ConvTranspose3d(maps, maps, self.pooling, self.pooling)
        self.after = nn.Conv3d(maps * (1 + bool(pooling)), outputs, kernel, padding=padding)

    def forward(self, x):
        x = torch.tanh(self.before(x))
        if self.pooling:
            up = self.up(self.below(nn.functional.max_pool3d(x, self.pooling)))
            margins = [(a - b) // 2 for a, b in zip(x.shape[2:], up.shape[2:], strict=True)]
            crop = [slice(m, m + n) for m, n in zip(margins, up.shape[2:], strict=True)]
            x = torch.cat([x[:, :, *crop], up], 1)
        return self.after(x) / 4


def unet(pooling=((1, 2, 2),), kernel=(3, 3, 3), padded=False, inputs=1, outputs=2, seed=0):
    """As it stands: context [4, 6, 6] and step [1, 2, 2]."""
    return seeded(lambda: UNet(pooling, tuple(kernel), padded, inputs, outputs), seed)
