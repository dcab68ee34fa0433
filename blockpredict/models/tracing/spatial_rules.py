"""Rules for operators that move or resample voxels: windows, interpolation, crops and pads."""

import math
from collections.abc import Sequence
from dataclasses import replace

from blockpredict.geometry.blocks import ceil_div
from blockpredict.models.tracing.axis_mapping import (
    Axis,
    AxisMapping,
    Window,
    padded,
    reflected,
    upsampled,
)
from blockpredict.models.tracing.call import Call
from blockpredict.models.tracing.errors import ChannelError, RankError

# Slices with no end are given one far beyond any tile.
_OPEN_END = 2**20


def _per_dim(value: int | Sequence[int], count: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * count if len(values) == 1 else values


def _windows(call: Call, kernel: Sequence[int]) -> dict[int, Window]:
    count, arguments = len(kernel), call.arguments
    stride = _per_dim(arguments["stride"] or kernel, count)
    padding = _per_dim(arguments["padding"], count)
    dilation = _per_dim(arguments.get("dilation", 1), count)
    return {
        call.input.ndim - count + i: Window(
            (kernel[i] - 1) * dilation[i] + 1, stride[i], padding[i]
        )
        for i in range(count)
    }


def _slide(call: Call, windows: dict[int, Window]) -> AxisMapping:
    shape = call.input.shape
    touched = [
        (i, a, windows[a.dim]) for i, a in enumerate(call.mapping.axes) if a and a.dim in windows
    ]
    call.constants += windows.values()
    call.require(
        (i for i, a, w in touched if w.output_size(shape[a.dim]) < 1), "gets too few voxels"
    )
    dropping = [(i, a, w) for i, a, w in touched if w.drops_remainder(a, shape[a.dim])]
    if not call.lenient:
        call.require((i for i, _, _ in dropping), "drops a remainder")
    sizes = call.output.shape
    mapping = call.moved(
        lambda _, a: windows[a.dim].slide(a, shape[a.dim], sizes[a.dim]) if a.dim in windows else a
    )
    if any(not window.fits(shape[axis.dim]) for _, axis, window in dropping):
        return call.not_local("drops a remainder at this size", mapping)
    return mapping


def convolution(call: Call) -> AxisMapping:
    tensor, weight = call.arguments["input"], call.arguments["weight"]
    if len(call.tracked) > 1 or tensor is not call.input or 1 in call.mapping.dims:
        return call.unknown()
    if weight.ndim != tensor.ndim:
        raise RankError(f"{call.where()} is a {weight.ndim - 2}D convolution")
    transposed = call.arguments["transposed"]
    expected = weight.shape[0] if transposed else weight.shape[1] * call.arguments["groups"]
    if expected != tensor.shape[1] and not call.mapping.unknown:
        raise ChannelError(
            f"The model's {call.where()} takes {expected} channel(s), but gets {tensor.shape[1]}. "
            "Check the input's channels: pick some with input.channels, or correct input.axes."
        )
    windows = _windows(call, weight.shape[2:])
    if not transposed:
        mapping = _slide(call, windows)
        call.flops = 2 * weight.numel() * math.prod(call.output.shape[2:])
        return mapping
    call.flops = 2 * weight.numel() * math.prod(tensor.shape[2:])
    call.constants += windows.values()
    old, new = tensor.shape, call.output.shape
    return call.moved(
        lambda _, a: windows[a.dim].spread(a, old[a.dim], new[a.dim]) if a.dim in windows else a
    )


def pooling(call: Call) -> AxisMapping:
    count = 3 if "3d" in call.name else 2
    if call.input.ndim - count not in (1, 2):
        raise RankError(f"{call.where()} is a {count}D pooling")
    return _slide(call, _windows(call, _per_dim(call.arguments["kernel_size"], count)))


def interpolation(call: Call) -> AxisMapping:
    old, new = call.input.shape, call.output.shape
    arguments = call.arguments
    resized = {i: a.dim for i, a in enumerate(call.mapping.axes) if a and a.dim >= 2}
    factors = [value for name, value in arguments.items() if name.startswith("scale")]
    given = dict(zip(range(len(old) - 1, 1, -1), reversed(factors), strict=False))
    call.factors = {
        i: given[dim] for i, dim in resized.items() if isinstance(given.get(dim), float)
    }
    # Nearest from n - 1 voxels to n repeats the first voxel, whatever n is.
    filled = {
        axis.dim
        for axis in call.mapping.axes
        if axis and axis.shortfall == new[axis.dim] - old[axis.dim] == 1
        if call.name.startswith("upsample_nearest") and not isinstance(given.get(axis.dim), float)
    }
    uneven = [
        index
        for index, dim in resized.items()
        if (dim not in filled and max(old[dim], new[dim]) % min(old[dim], new[dim]))
        or (isinstance(given.get(dim), float) and not math.isclose(given[dim], new[dim] / old[dim]))
    ]
    if not call.lenient:
        call.require(uneven, "resizes by an uneven factor")
    if uneven:
        return call.not_local("resizes by a factor that depends on the tile's size")

    mapping = call.moved(
        lambda i, axis: _resized_axis(call, axis, axis.dim in filled) if i in resized else axis
    )
    if arguments.get("align_corners") and any(old[dim] != new[dim] for dim in resized.values()):
        return call.not_local("uses align_corners=True, which depends on the tile's size", mapping)
    return mapping


def taps_of(call: Call) -> int:
    """Return how many elements an interpolation reads along each axis."""
    return 4 if "cubic" in call.name else 2 if "linear" in call.name else 1


def _resized_axis(call: Call, axis: Axis, repeats_first: bool) -> Axis:
    """Return an axis after interpolation, and add its factor to the call's constants."""
    if repeats_first:
        call.constants.append("repeats the first voxel")
        return replace(padded(axis, 1, 0), padding=0)
    size, output_size = call.input.shape[axis.dim], call.output.shape[axis.dim]
    taps = taps_of(call)
    call.constants.append(output_size / size)
    if output_size >= size:
        return upsampled(axis, output_size // size, taps if output_size > size else 1)
    factor, beyond = size // output_size, taps // 4
    return Window(factor + 2 * beyond, factor, beyond).slide(axis, size, output_size)


def pixel_shuffle(call: Call) -> AxisMapping:
    factor, ndim = call.arguments["upscale_factor"], call.input.ndim
    if ndim - 3 in call.mapping.dims:
        return call.unknown()
    return call.moved(lambda _, a: upsampled(a, factor) if a.dim >= ndim - 2 else a)


def pixel_unshuffle(call: Call) -> AxisMapping:
    factor, ndim = call.arguments["downscale_factor"], call.input.ndim
    if ndim - 3 in call.mapping.dims:
        return call.unknown()
    return _slide(call, dict.fromkeys((ndim - 2, ndim - 1), Window(factor, factor)))


def padding(call: Call) -> AxisMapping:
    amounts = call.arguments.get("pad") or call.arguments["padding"]

    call.constants += amounts

    def pad(_: int, axis: Axis) -> Axis:
        at = 2 * (call.input.ndim - 1 - axis.dim)
        before, after = amounts[at : at + 2] or (0, 0)
        return (reflected if "reflection" in call.name else padded)(axis, before, after)

    return call.moved(pad)


def slicing(call: Call) -> AxisMapping:
    (dim,), (_, source) = call.dims("dim"), call.tracked[0]
    cut = [index for index, axis in enumerate(source.axes) if axis and axis.dim == dim]
    if not cut:
        return replace(call.mapping, is_crop=source.is_crop)
    size, start, end = call.input.shape[dim], call.arguments["start"], call.arguments["end"]
    kept = range(size)[start : end : call.arguments["step"]]
    # A slice clamps silently, so a crop frozen by tracing "works" on too small an input.
    if not kept or any(size < abs(bound or 0) < _OPEN_END for bound in (start, end)):
        call.require(cut, "gets too few voxels")
    if size % kept.step and not call.lenient:
        call.require(cut, "drops a remainder")
    call.constants.append(kept.start)
    call.margins[cut[0]] = kept.start, size - kept.stop

    def crop(_: int, axis: Axis) -> Axis:
        before = ceil_div(axis.halo[0] - kept.start, kept.step)
        after = len(kept) - ceil_div(size - axis.halo[1] - kept.start, kept.step)
        return Axis(dim, axis.stride * kept.step, (max(0, before), max(0, after)))

    mapping = call.moved(lambda index, axis: crop(index, axis) if axis.dim == dim else axis)
    return replace(mapping, is_crop=source.is_crop or len(kept) < size)
