"""The tolerance policy: how far two results of one model may differ by rounding alone.

Values may differ by `tolerance` times their `error_scale`, and `allowed_strays` of them by more.
A worker's self-check applies this leniently, since a false alarm stops a sound run. `verify`
applies it strictly, since a miss leaves wrong voxels in the output.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor  # torch takes seconds to import, and `verify` may not need it

# Kernels differ by shape and device, and a deep net compounds that.
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 3e-2, "bfloat16": 1e-1, "int8": 1e-1}
_ON_CPU_IN_FLOAT32 = 1e-4
_COARSE_TOLERANCE = 0.01  # TF32 and fewer bits are above this
_STRAY_SHARE = 0.002
_LEAST_PLANE = 64  # voxels
_JITTER_MARGIN = 4
_LAST_BITS = 2**-21  # of float32, since a few repeats may happen to agree


def tolerance(precision: str, device: str) -> float:
    """Return the rounding error of a precision, as a share of the `error_scale`."""
    if device == "cpu" and precision in ("float32", "tf32"):
        return _ON_CPU_IN_FLOAT32
    return _TOLERANCES[precision]


def error_scale(low: float, high: float, probabilities: bool) -> float:
    """Return the magnitude to which the rounding errors of values in a range are proportional."""
    # A small probability has the error of its large logit, so it is judged on a scale of 1.
    return max(-low, high, 1 if probabilities else 0)


def strict_scale(low: float, high: float, relative: float, activated: bool) -> float:
    """Return the strict `error_scale` of values in a range.

    A model may end in a sigmoid of its own, but only a coarse precision gets the benefit of that.
    """
    return error_scale(low, high, activated or (low >= 0 and relative >= _COARSE_TOLERANCE))


def allowed_strays(count: int, relative: float, *, strict: bool) -> float:
    """Return how many of `count` values may be beyond the tolerance.

    A threshold or a steep sigmoid inside a model turns rounding into large differences, in a share
    of the values that is about as large as the tolerance.
    """
    if strict:
        return min(_STRAY_SHARE, relative) * count
    return max(1, max(_STRAY_SHARE, relative) * count)


def scale_of(values: "Tensor") -> float:
    """Return the lenient `error_scale` of a tensor. NaN and infinity count as 0."""
    low, high = map(float, values.nan_to_num(0, 0, 0).aminmax())
    return error_scale(low, high, probabilities=low >= 0)


def disagreement(
    first: "Tensor", second: "Tensor", relative: float, scale: float | None = None
) -> float | None:
    """Return the largest difference, or None if rounding explains it. Tensors end in z, y, x."""
    difference = (first - second).abs().nan_to_num(0, 0, 0)
    differs = difference > relative * (scale_of(first) if scale is None else scale)
    strays = allowed_strays(difference.numel(), relative, strict=False)
    if differs.sum() > strays or _fills_a_plane(differs):
        return float(difference.max())
    return None


def is_within_jitter(first: "Tensor", other: "Tensor", *repeats: "Tensor") -> bool:
    """Whether two batches' first samples differ no more than `first` and its repeats do.

    Some of cuDNN's kernels sum in an order that varies, and so do their last bits.
    """
    jitter = max(float((first - repeat).abs().max()) for repeat in repeats)
    allowed = max(_JITTER_MARGIN * jitter, _LAST_BITS * scale_of(first))
    return float((first[:1] - other[:1]).abs().max()) <= allowed


def _fills_a_plane(differs: "Tensor") -> bool:
    """Whether most of one plane of one channel differs. Strays from rounding lie scattered."""
    for axes in ((-1, -2), (-1, -3), (-2, -3)):
        area = differs.shape[axes[0]] * differs.shape[axes[1]]
        if area >= _LEAST_PLANE and differs.sum(axes).max() > area / 2:
            return True
    return False
