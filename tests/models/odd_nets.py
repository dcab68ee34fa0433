"""2D nets that are unusual in one way each, for `model.factory`."""

import multiprocessing
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional


class Remembers(nn.Module):
    """A box filter that keeps something between passes."""

    def __init__(self, what):
        super().__init__()
        self.what, self.count, self.kept, self.cache = what, 0, None, {}
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        match self.what:
            case "buffer":
                self.total += 1
            case "buffer's data":
                self.total.data.add_(1)
            case "attribute":
                self.count += 1
            case "running mean":
                self.total = 0.9 * self.total + 0.1 * x.mean()
            case "last input":
                self.kept = x
            case "cache":
                x = x * self.cache.setdefault(x.shape, 1)
        return functional.avg_pool2d(x, 3, 1)


class NamesItsLayers(nn.Module):
    """A net with a local variable `layer_name`, which is no name of a layer."""

    def forward(self, x):
        x = functional.avg_pool2d(x, 3, 1)
        for layer_name in ("relu", "tanh"):
            x = getattr(torch, layer_name)(x)
        return x


class Quits(nn.Module):
    """A net that calls `sys.exit` at the moment that `when` names."""

    def __init__(self, when):
        super().__init__()
        self.when = when

    def train(self, mode=True):
        return sys.exit() if self.when == "eval" else super().train(mode)

    def forward(self, x):
        # The noise of a worker's own trials is above 0.2.
        if self.when == "always" or (not x.is_meta and (self.when == "real" or x.min() < 0.2)):
            sys.exit()
        return x * 2


class QuittingArray:
    """An input array that calls `sys.exit` when it is read."""

    shape, dtype = (2, 8, 8), "uint8"

    def __getitem__(self, where):
        sys.exit()


class Resizes(nn.Module):
    """A net that only resizes, by any factor."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return functional.interpolate(x, scale_factor=self.factor, mode="bilinear")


class ShortUpsampling(nn.Module):
    """Its transposed convolution gives 2n - 1 voxels, which are brought to the skip's size."""

    def __init__(self, mode="nearest"):
        super().__init__()
        torch.manual_seed(0)
        self.mode, self.down = mode, nn.Conv2d(1, 2, 3, padding=1)
        self.up = nn.Sequential(nn.ConvTranspose2d(2, 1, 3, 2, 1), nn.Tanh())

    def forward(self, x):
        coarse = self.up(self.down(functional.max_pool2d(x, 2)))
        return x + functional.interpolate(coarse, x.shape[2:], mode=self.mode)


class Hinted(nn.Module):
    """A convolution with an optional second input."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3)

    def forward(self, x, hint=None):
        return self.conv(x if hint is None else x + hint)


def threshold(files):
    return nn.Threshold(float(Path(files["level"]).read_text()), 0)


def with_a_logger(pid_file):
    logger = multiprocessing.get_context("fork").Process(target=time.sleep, args=(90,), daemon=True)
    logger.start()
    Path(pid_file).write_text(str(logger.pid))
    return nn.AvgPool2d(3, 1)
