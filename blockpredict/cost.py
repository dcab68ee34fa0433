"""What a forward pass costs, as a function of its input shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.facts import Record


class Work(Record):
    """Convolutions whose feature maps are smaller than the input by the same amount."""

    flops_per_voxel: float
    shrink: tuple[float, float, float]


class Cost(Record):
    """Figures are per input voxel. The defaults stand for a model whose layers are hidden."""

    work: tuple[Work, ...] = (Work(flops_per_voxel=1e5, shrink=(0, 0, 0)),)
    live_values: float = 256  # the most activations alive at once
    widest: float = 64  # values in the largest single tensor

    def flops(self, shape: Sequence[Any]) -> NDArray[np.float64]:
        """Of one pass. Sizes may be arrays, which are broadcast."""
        total = np.zeros(())
        for work in self.work:
            sizes = [np.maximum(n - lost, 1) for n, lost in zip(shape, work.shrink, strict=True)]
            total = total + work.flops_per_voxel * math.prod(sizes)
        return total

    @property
    def flops_per_voxel(self) -> float:
        """With no context at all."""
        return sum(work.flops_per_voxel for work in self.work)
