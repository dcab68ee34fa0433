"""Converting the model's float32 values to the output's dtype."""

import math

import numpy as np
import torch
from torch import Tensor

from blockpredict.errors import BlockpredictError
from blockpredict.plans.plan import OutputPlan


class NotFiniteError(BlockpredictError):
    """Raised when the model's result is NaN or infinite, or would be so in the output's dtype."""


def encode(values: Tensor, inside: Tensor | None, output: OutputPlan, target: Tensor) -> int:
    """Encode `values` into `target`, with 0 where `inside` is false. Return how many clipped."""
    if inside is not None:
        values = values.masked_fill(~inside, output.range[0] if output.range else 0)
    # Far faster than `aminmax` on a view with gaps. Both propagate NaN.
    lowest, highest = torch.stack([values.amin(), values.amax()]).tolist()
    if not math.isfinite(lowest + highest):
        raise NotFiniteError(
            "the model gave NaN or infinity. Check the input there, and input.normalize; in "
            "float16, try `precision: bfloat16`"
        )
    if output.argmax:
        target.copy_(values.max(0, keepdim=True).indices)  # 0 where all channels were masked
        return 0
    if output.range is None:
        if max(-lowest, highest) > torch.finfo(target.dtype).max:
            raise NotFiniteError(
                f"the model gave {max(lowest, highest, key=abs):g}, which is infinity as "
                f"{output.dtype}. Store float32"
            )
        target.copy_(values)
        return 0
    (zero, full), top = output.range, np.iinfo(output.dtype).max
    levels = (values - zero).mul_(top / (full - zero)) if zero else values * (top / full)
    levels.round_()
    clipped = 0
    if lowest < min(zero, full) or highest > max(zero, full):
        clipped = int(torch.count_nonzero((levels < 0) | (levels > top)))
        levels.clamp_(0, top)
    # A CPU converts floats to signed integers with vector instructions, but not to unsigned ones.
    target.copy_(levels.to(torch.int16 if top < 2**15 else torch.int32))
    return clipped
