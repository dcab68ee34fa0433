"""Tiny Cellpose 3 files, and images in which one of them finds cells."""

import itertools

import numpy as np
import torch

from blockpredict.models.loaders.cellpose.package import net_class

RADIUS = 8  # of `cones`
_PITCH = 20
_LIFT = 100  # keeps values above 0, through the ReLUs


def write_random_net(path, channels=2, outputs=3, **diameters):
    """Save and return a net whose result depends on all of its window."""
    torch.manual_seed(0)
    net = net_class()([channels, 4, 4], outputs, 3, **diameters).eval()
    torch.save(net.state_dict(), path)
    return net


@torch.no_grad()
def write_cone_finder(path):
    """Save a net whose flows are the first channel's slope, and whose logit is its brightness."""
    net = net_class()([2, 3, 3], 3, 3, diam_mean=2.0 * RADIUS)
    for layer in net.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.weight.zero_(), layer.bias.zero_()
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_var -= layer.eps
    down, up = net.downsample.down, net.upsample.up
    first, slope = down[0].conv[0][2], torch.tensor([-0.5, 0, 0.5]) * 4 * RADIUS
    first.weight[0, 0, :, 1], first.weight[1, 0, 1, :], first.weight[2, 0, 1, 1] = slope, slope, 10
    first.bias += _LIFT
    for passing in (down[0].conv[1][2], up[0].conv[1].conv[2]):
        passing.weight[:, :, 1, 1] = torch.eye(3)
    net.output[2].weight[:, :, 0, 0] = torch.eye(3)
    net.output[2].bias -= _LIFT + torch.tensor([0, 0, 1.5])
    down[1].proj[1].bias += 1  # a style of zeros has no direction
    torch.save(net.state_dict(), path)


def cones(shape, seed=0):
    """Return a 2D or 3D image of round cells that brighten towards their centres, and those."""
    rng = np.random.default_rng(seed)
    places = itertools.product(*(range(_PITCH // 2, n - RADIUS, _PITCH) for n in shape))
    centres = np.array([place + rng.uniform(-1, 1, len(shape)) for place in places])
    voxels, image = np.indices(shape).T, np.zeros(shape)
    for centre in centres:
        image = np.maximum(image, 1 - np.linalg.norm(voxels - centre, axis=-1).T / RADIUS)
    return (100 + 1000 * image).astype(np.uint16), centres
