"""Setting and restoring torch's flags, which hold for a whole process."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


@contextmanager
def computing(precision: str) -> Iterator[None]:
    """Set torch's flags for inference in a precision, and restore them afterwards."""
    cudnn = torch.backends.cudnn
    searched, cudnn.benchmark = cudnn.benchmark, True
    try:
        with torch.no_grad(), rounding_as(precision):
            yield
    finally:
        cudnn.benchmark = searched


@contextmanager
def rounding_as(precision: str) -> Iterator[None]:
    """For `float32`, turn off TF32 and the like, whatever the model's code has asked for."""
    if precision != "float32":
        yield
        return
    cudnn, before = torch.backends.cudnn, [(op, op.fp32_precision) for op in _operator_flags()]
    # The older flags must agree with the newer ones, or reading them raises.
    allowed, matmul = True, "highest"
    with suppress(RuntimeError):
        allowed = cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    for operator, _ in before:
        operator.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = allowed
        torch.set_float32_matmul_precision(matmul)
        for operator, value in before:
            operator.fp32_precision = "none"  # inherit, if that has the same value
            if operator.fp32_precision != value:
                operator.fp32_precision = value


def _operator_flags() -> list[Any]:
    """Return the backends that have an `fp32_precision` of their own, from torch 2.9 on."""
    backends: Any = torch.backends
    if not hasattr(backends.cudnn, "conv"):
        return []
    cudnn, onednn = backends.cudnn, backends.mkldnn
    return [cudnn.conv, cudnn.rnn, backends.cuda.matmul, onednn.conv, onednn.rnn, onednn.matmul]
