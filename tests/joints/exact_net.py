"""A `model.factory` whose sums are of small whole numbers, so that their order changes no bit."""

import torch


class ExactNet(torch.nn.Module):
    """Filters each channel with a context of 1. The result is on [0, 1]."""

    def __init__(self, channels, divisor=256):
        super().__init__()
        self.filter = torch.nn.Conv3d(channels, channels, 3, bias=False)
        self.divisor = divisor

    def forward(self, x):
        return (self.filter((x * 8).round()) / self.divisor).clamp(0, 1)
