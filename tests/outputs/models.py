"""Models whose results a test can work out with numpy. This file is a `model.factory`."""

import torch
from torch import nn


class Shades(nn.Module):
    """Three classes of brightness, in 2D or 3D. With `heads`, also the input itself."""

    def __init__(self, heads=False):
        super().__init__()
        self.heads = heads

    def forward(self, x):
        shades = torch.cat([x, 1 - x, 0 * x + 0.7], 1)
        return {"shades": shades, "copy": x * 1} if self.heads else shades


class Inverse(nn.Module):
    """One minus the input."""

    def forward(self, x):
        return 1 - x


class Difference(nn.Module):
    """The first input minus the first channel of the second."""

    def forward(self, first, second):
        return first - second[:, :1]
