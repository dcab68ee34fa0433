"""Models whose results can be worked out by eye. This file also serves as a `model.factory`."""

import torch
from torch import nn
from torch.nn import functional

from tests import nets


def model(name, **args):
    return {"factory": f"{__file__}:{name}", "args": args}


def linear(gains=(1.0,), biases=None, ndim=3, stride=1):
    """Channel c is gains[c] * input + biases[c], averaged over `stride` voxels in y and x."""
    kernel = (1, stride, stride)[-ndim:]
    layer = {2: nn.Conv2d, 3: nn.Conv3d}[ndim](1, len(gains), kernel, kernel)
    with torch.no_grad():
        layer.weight[:] = torch.tensor(gains).reshape(-1, *[1] * (ndim + 1)) / stride**2
        layer.bias[:] = torch.tensor(biases or [0.0] * len(gains))
    return layer


def doubling():
    return nn.Sequential(linear(), nn.Upsample(scale_factor=(1, 2, 2)))


def normalised():
    """Not local."""
    return nn.Sequential(nets.unet(padded=True), nn.InstanceNorm3d(2))


def steep():
    """Probabilities from logits of up to some tens, most of them very small."""
    net = nets.unet()
    with torch.no_grad():
        net.after.weight *= 20
        net.after.bias -= 60
    return nn.Sequential(net, nn.Sigmoid())


class Pair(nn.Module):
    """Two inputs and two heads: their sum, and all their channels."""

    def forward(self, first, second):
        return {"sum": first + second[:, :1], "both": torch.cat([first, second], 1)}


class Logarithm(nn.Module):
    """Minus infinity where the input is 0."""

    def forward(self, x):
        return functional.relu(x).log()
