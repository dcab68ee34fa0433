"""torch's flags, which hold for a whole process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_HAS_NEW_FLAGS = hasattr(torch.backends.cudnn, "conv")


@contextmanager
def computing(precision: str) -> Iterator[None]:
    """torch's flags for a run, restored afterwards."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    owners = [(cudnn, getattr(cudnn, "conv", cudnn)), (matmul, matmul)]
    loose: list[Any] = [old for old, new in owners if precision == "float32" and _uses_tf32(new)]
    searched, cudnn.benchmark = cudnn.benchmark, True
    for owner in loose:
        owner.allow_tf32 = False
    try:
        with torch.no_grad():
            yield
    finally:
        cudnn.benchmark = searched
        for owner in loose:
            owner.allow_tf32 = True


def _uses_tf32(owner: Any) -> bool:
    # From torch 2.9 on, reading the old flag raises if the caller has set the new one.
    return bool(owner.fp32_precision == "tf32" if _HAS_NEW_FLAGS else owner.allow_tf32)
