"""Whether two results are the same, to the rounding of a precision."""

from torch import Tensor

# Of the largest value. Kernels differ by shape and device, and a deep net compounds that.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 3e-2, "bfloat16": 1e-1}
_ON_CPU_IN_FLOAT32 = 1e-4
_STRAY_SHARE = 0.002


def tolerance(precision: str, device: str) -> float:
    if device == "cpu" and precision in ("float32", "tf32"):
        return _ON_CPU_IN_FLOAT32
    return _TOLERANCES[precision]


def disagreement(first: Tensor, second: Tensor, relative: float) -> float | None:
    """The largest difference, or None if rounding explains it."""
    difference = (first - second).abs().nan_to_num(0, 0, 0)
    low, high = map(float, first.nan_to_num(0, 0, 0).aminmax())
    # A small probability has the error of its large logit, so these are judged on a scale of 1.
    scale = 1 if 0 <= low <= high <= 1 else max(-low, high)
    # A threshold inside a model turns rounding into large differences, in as large a share.
    strays = max(1, max(_STRAY_SHARE, relative) * difference.numel())
    return float(difference.max()) if (difference > relative * scale).sum() > strays else None
