"""Rules for operators that move or resample voxels: windows, interpolation, crops and pads."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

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
from blockpredict.models.tracing.graph import Kind, ReceptiveField

# Slices with no end are given one far beyond any tile.
_OPEN_END = 2**20
_aten = torch.ops.aten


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


def _over_space(call: Call, kind: Kind, receptive_fields: dict[int, ReceptiveField]) -> None:
    """Note how a sweep runs an operator that takes all dimensions after the channels as space."""
    is_space = call.mapping.dims == set(receptive_fields) == set(range(2, call.input.ndim))
    call.kind, call.receptive_fields = kind if is_space else None, receptive_fields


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
        _over_space(call, "convolution", {dim: ReceptiveField(w) for dim, w in windows.items()})
        mapping = _slide(call, windows)
        call.flops = 2 * weight.numel() * math.prod(call.output.shape[2:])
        return mapping
    # Where the stride is longer than the kernel, the gaps hold the bias.
    filled = {dim: replace(w, extent=max(w.extent, w.stride)) for dim, w in windows.items()}
    _over_space(
        call, "convolution", {d: ReceptiveField(w, spreads=True) for d, w in filled.items()}
    )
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
    windows = _windows(call, _per_dim(call.arguments["kernel_size"], count))
    fields = {
        dim: ReceptiveField(w, pads_itself=True, least=w.extent) for dim, w in windows.items()
    }
    _over_space(call, "other", fields)
    mapping = _slide(call, windows)
    # Max-blur pooling loses a voxel here, and its strided blur then pads as if it had not.
    short = {dim for dim, window in windows.items() if window == Window(2)}
    axes = (replace(a, padding=-1) if a and a.dim in short else a for a in mapping.axes)
    return replace(mapping, axes=tuple(axes))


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
    _over_space(call, "other" if filled else "resize", call.receptive_fields)
    if any(old[dim] != new[dim] for dim in resized.values() if filled and dim not in filled):
        call.kind = None
    elif filled:
        pad = _aten.replication_pad3d if len(old) == 5 else _aten.replication_pad2d
        amounts = [n for dim in range(len(old) - 1, 1, -1) for n in (int(dim in filled), 0)]
        call.on_parts = pad.default, call.input, amounts
    if arguments.get("align_corners") and any(old[dim] != new[dim] for dim in resized.values()):
        return call.not_local("uses align_corners=True, which depends on the tile's size", mapping)
    return mapping


def _resized_axis(call: Call, axis: Axis, repeats_first: bool) -> Axis:
    """Return an axis after interpolation, and note its factor and receptive field on the call."""
    if repeats_first:
        call.constants.append("repeats the first voxel")
        call.receptive_fields[axis.dim] = ReceptiveField(Window(1, 1, 1), pads_itself=True)
        return replace(padded(axis, 1, 0), padding=0)
    size, output_size = call.input.shape[axis.dim], call.output.shape[axis.dim]
    taps = 4 if "cubic" in call.name else 2 if "linear" in call.name else 1
    call.constants.append(output_size / size)
    if spreads := output_size >= size:
        factor, taps = output_size // size, taps if output_size > size else 1
        margin, resized = upsampled(Axis(0), factor, taps).border[0], upsampled(axis, factor, taps)
    else:
        factor, beyond = size // output_size, taps // 4
        margin = factor * beyond  # whole strides, so that a part has the same factor
        resized = Window(factor + 2 * beyond, factor, beyond).slide(axis, size, output_size)
    window = Window(factor + 2 * margin, factor, margin)
    call.receptive_fields[axis.dim] = ReceptiveField(window, spreads, pads_itself=True)
    return resized


def spread_out(call: Call, mapping: AxisMapping, factors: dict[int, int]) -> AxisMapping:
    """Return the mapping after channels were moved into some dimensions, so many for each voxel."""
    call.receptive_fields = {d: ReceptiveField(Window(n, n), n > 1) for d, n in factors.items()}
    axes = (upsampled(a, factors[a.dim]) if a and a.dim in factors else a for a in mapping.axes)
    return replace(mapping, axes=tuple(axes))


def pixel_shuffle(call: Call) -> AxisMapping:
    factor, ndim = call.arguments["upscale_factor"], call.input.ndim
    if ndim - 3 in call.mapping.dims:
        return call.unknown()
    return spread_out(call, call.mapping, dict.fromkeys((ndim - 2, ndim - 1), factor))


def pixel_unshuffle(call: Call) -> AxisMapping:
    factor, ndim = call.arguments["downscale_factor"], call.input.ndim
    if ndim - 3 in call.mapping.dims:
        return call.unknown()
    windows = dict.fromkeys((ndim - 2, ndim - 1), Window(factor, factor))
    call.receptive_fields = {dim: ReceptiveField(window) for dim, window in windows.items()}
    return _slide(call, windows)


def padding(call: Call) -> AxisMapping:
    amounts = call.arguments.get("pad") or call.arguments["padding"]
    call.constants += amounts
    dims = range(call.input.ndim - 1, -1, -1)
    pairs = dict(zip(dims, zip(amounts[::2], amounts[1::2], strict=True), strict=False))
    reflects, space = "reflection" in call.name, call.mapping.dims
    if call.name == "constant_pad_nd":  # a sweep pads space as it gathers a part
        moved = {dim: pair for dim, pair in pairs.items() if dim in space and any(pair)}
        call.receptive_fields = {d: ReceptiveField(Window(1, 1, n)) for d, (n, _) in moved.items()}
        call.kind, call.fill = "pad" if moved else "other", call.arguments["value"]
        rest = [0 if dim in space else n for dim, pair in pairs.items() for n in pair]
        call.on_parts = _aten.constant_pad_nd.default, call.input, rest, call.fill
    else:
        call.kind = "other" if min(amounts) >= 0 else None
        call.receptive_fields = {
            dim: ReceptiveField(Window(1, 1, p[0]), pads_itself=True, least=1 + reflects * max(p))
            for dim, p in pairs.items()
        }
    call.works_along(dim for dim, pair in pairs.items() if any(pair))
    pad = reflected if reflects else padded
    return call.moved(lambda _, axis: pad(axis, *pairs.get(axis.dim, (0, 0))))


def slicing(call: Call) -> AxisMapping:
    (dim,) = call.dims("dim")
    cut = [index for index, axis in enumerate(call.mapping.axes) if axis and axis.dim == dim]
    if not cut:
        call.kind = "crop" if call.output.shape == call.input.shape else "other" if dim else None
        return call.mapping
    size, start, end = call.input.shape[dim], call.arguments["start"], call.arguments["end"]
    kept = range(size)[start : end : call.arguments["step"]]
    # A slice clamps silently, so a crop frozen by tracing "works" on too small an input.
    if not kept or any(size < abs(bound or 0) < _OPEN_END for bound in (start, end)):
        call.require(cut, "gets too few voxels")
    if size % kept.step and not call.lenient:
        call.require(cut, "drops a remainder")
    call.constants.append(kept.start)
    call.margins[cut[0]] = kept.start, size - kept.stop
    call.kind = "crop" if kept.step == 1 else "other"
    call.receptive_fields[dim] = ReceptiveField(Window(1, kept.step, -kept.start))
    call.on_parts = _aten.slice.Tensor, call.input, dim, None, None, kept.step

    def crop(_: int, axis: Axis) -> Axis:
        before = ceil_div(axis.border[0] - kept.start, kept.step)
        after = len(kept) - ceil_div(size - axis.border[1] - kept.start, kept.step)
        return Axis(dim, axis.stride * kept.step, (max(0, before), max(0, after)))

    return call.moved(lambda index, axis: crop(index, axis) if axis.dim == dim else axis)
