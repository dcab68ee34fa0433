"""Nets with a context of 1, most of which a sweep can't take. It serves as a `model.factory`."""

import torch
from torch import nn


def plain():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Conv3d(1, 3, 3), nn.BatchNorm3d(3), nn.ReLU(), nn.Conv3d(3, 2, 1))
        net[1].running_mean.normal_(0, 0.1)
    return net.eval()


def spreading(groups):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        up = nn.ConvTranspose3d(4, 4, 3, 2, 1, 1, groups)
        net = nn.Sequential(nn.Conv3d(1, 4, 2, 2), up, nn.BatchNorm3d(4))
        net[2].running_mean.normal_(0, 0.1)
        net[2].running_var.uniform_(0.5, 2)
    return net.eval()


class Base(nn.Module):
    """`plain`, and a pooling over its channels."""

    def __init__(self):
        super().__init__()
        self.body, self.head = plain(), nn.AvgPool3d((1, 1, 2))


class PoolsChannels(Base):
    """Ends in a window that slides along the channels."""

    def forward(self, x):
        return self.head(self.body(x).movedim(1, -1)).movedim(-1, 1)


class WritesThroughView(Base):
    """Activates a view in place that is no selection of channels."""

    def forward(self, x):
        y = self.body(x)
        y.movedim(1, -1).sigmoid_()
        return y


class TestsDevice(Base):
    """Takes another branch when it is traced."""

    def forward(self, x):
        return self.body(x) * (2 if x.is_cpu else 1)


def odd(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return globals()[name]().eval()
