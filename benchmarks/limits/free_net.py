"""A `model.factory` with many output channels and next to no arithmetic."""

import torch


class Fan(torch.nn.Module):
    """Scales its input by another gain for each channel. Equal ones would compress to nothing."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("gains", torch.linspace(0.5, 1, channels).view(1, -1, 1, 1, 1))

    def forward(self, raw: torch.Tensor) -> torch.Tensor:
        return raw * self.gains
