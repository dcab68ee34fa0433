"""A `model.factory` whose sums are of small whole numbers, so that their order changes no bit."""

import torch
from scipy import ndimage


class ExactNet(torch.nn.Module):
    """Filters each channel with a context of 1. The result is on [0, 1]."""

    def __init__(self, channels, divisor=256, has_norm=False):
        super().__init__()
        self.filter = torch.nn.Conv3d(channels, channels, 3, bias=False)
        self.divisor, self.has_norm = divisor, has_norm

    def forward(self, x):
        if self.has_norm:
            x = (torch.nn.functional.instance_norm(x) / 4 + 0.5).clamp(0, 1)
        return (self.filter((x * 8).round()) / self.divisor).clamp(0, 1)


def segmenter(threshold):
    """A `segment.factory`."""
    return lambda image: ndimage.label(image[0] > threshold)[0]
