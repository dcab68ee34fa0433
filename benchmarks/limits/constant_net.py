"""A `model.factory` for plans, in which weights play no part."""

from typing import Any

import torch

from benchmarks.nets import UNet


def build(**args: Any) -> torch.nn.Module:
    torch.manual_seed(0)
    return UNet(**args)
