"""Whether two results are the same, to the rounding of a precision."""

from torch import Tensor

# Of the largest value. Kernels differ by shape and device, and a deep net compounds that.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 3e-2, "bfloat16": 1e-1}
_ON_CPU_IN_FLOAT32 = 1e-4
# A threshold inside a model turns rounding into a few large differences.
_STRAY_SHARE = 0.002


def tolerance(precision: str, device: str) -> float:
    if device == "cpu" and precision in ("float32", "tf32"):
        return _ON_CPU_IN_FLOAT32
    return _TOLERANCES[precision]


def disagreement(first: Tensor, second: Tensor, relative: float) -> float | None:
    """The largest difference, or None if rounding explains it."""
    difference = (first - second).abs().nan_to_num(0, 0, 0)
    limit = relative * float(first.abs().nan_to_num(0, 0, 0).max()) + 1e-7
    return float(difference.max()) if (difference > limit).float().mean() > _STRAY_SHARE else None
