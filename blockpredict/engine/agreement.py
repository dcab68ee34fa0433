"""Whether two results are the same, to the rounding of a precision."""

from torch import Tensor

# Of the largest value. Kernels differ by shape and device, and a deep net compounds that.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 3e-2, "bfloat16": 1e-1}
_ON_CPU_IN_FLOAT32 = 1e-4
_STRAY_SHARE = 0.002
_LEAST_PLANE = 64  # voxels


def tolerance(precision: str, device: str) -> float:
    if device == "cpu" and precision in ("float32", "tf32"):
        return _ON_CPU_IN_FLOAT32
    return _TOLERANCES[precision]


def scale_of(values: Tensor) -> float:
    """The size of value to which rounding errors are in proportion."""
    low, high = map(float, values.nan_to_num(0, 0, 0).aminmax())
    # A small probability has the error of its large logit, so these are judged on a scale of 1.
    return 1 if 0 <= low <= high <= 1 else max(-low, high)


def disagreement(
    first: Tensor, second: Tensor, relative: float, scale: float | None = None
) -> float | None:
    """The largest difference, or None if rounding explains it. Tensors end in z, y, x."""
    difference = (first - second).abs().nan_to_num(0, 0, 0)
    differs = difference > relative * (scale_of(first) if scale is None else scale)
    # A threshold inside a model turns rounding into large differences, in as large a share.
    strays = max(1, max(_STRAY_SHARE, relative) * difference.numel())
    if differs.sum() > strays or _fills_a_plane(differs):
        return float(difference.max())
    return None


def _fills_a_plane(differs: Tensor) -> bool:
    """Whether most of one plane of one channel differs. Strays from rounding lie scattered."""
    for axes in ((-1, -2), (-1, -3), (-2, -3)):
        area = differs.shape[axes[0]] * differs.shape[axes[1]]
        if area >= _LEAST_PLANE and differs.sum(axes).max() > area / 2:
            return True
    return False
