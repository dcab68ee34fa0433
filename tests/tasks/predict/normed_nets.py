"""Small nets with norms, and what fixed statistics must make of them."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests.nets import seeded


class Normed(nn.Module):
    """It has each kind of norm, and calls one module twice."""

    def __init__(self, ndim=3):
        super().__init__()
        conv, norm = getattr(nn, f"Conv{ndim}d"), getattr(nn, f"InstanceNorm{ndim}d")
        self.first, self.second = conv(1, 4, 3, padding=1), conv(4, 4, 3, padding=1)
        self.down, self.last = conv(4, 4, 2, 2), conv(4, 2, 1)
        self.up = getattr(nn, f"ConvTranspose{ndim}d")(4, 4, 2, 2)
        self.twice, self.group = norm(4, affine=True), nn.GroupNorm(2, 4)
        for each in (*self.twice.parameters(), *self.group.parameters()):
            nn.init.uniform_(each, 0.5, 1.5)

    def forward(self, x):
        x = self.twice(self.first(x)).relu()
        low = self.group(self.down(x)).relu()
        low = self.twice(self.second(low)).relu()
        return self.last(functional.instance_norm(self.up(low)) + x)


def normed(ndim=3, seed=0):
    return seeded(lambda: Normed(ndim), seed).eval()


class Gated(Normed):
    def forward(self, x):
        y = super().forward(x)
        return y * y.mean((2, 3, 4), keepdim=True).sigmoid()


def gated():
    return seeded(Gated).eval()


@torch.no_grad()
def with_statistics_of(net, tiles, volume):
    """One pass of a `Normed` over a volume, with the mean of the statistics of some tiles."""
    net, seen = copy.deepcopy(net).double(), []

    def forward(x, fixed):
        own = []

        def norm(x, groups, layer=None):
            grouped = x.reshape(groups, -1)
            own.append(torch.stack([grouped.mean(1), grouped.var(1, correction=0)]))
            mean, variance = (own if fixed is None else fixed)[len(own) - 1][..., None]
            y = ((grouped - mean) / (variance + 1e-5).sqrt()).reshape(4, -1)
            y = y * layer.weight[:, None] + layer.bias[:, None] if layer else y
            return y.reshape(x.shape)

        x = norm(net.first(torch.tensor(x / 255)[None]), 4, net.twice).relu()
        low = norm(net.down(x), 2, net.group).relu()
        low = norm(net.second(low), 4, net.twice).relu()
        seen.append(own)
        return net.last(norm(net.up(low), 4) + x).numpy()

    for tile in tiles:
        forward(np.ascontiguousarray(tile), None)
    return forward(volume, [torch.stack(each).mean(0) for each in zip(*seen, strict=True)])
