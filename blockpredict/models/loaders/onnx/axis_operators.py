"""ONNX's operators that move, cut and join voxels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from blockpredict.models.loaders import any_size
from blockpredict.models.loaders.onnx.call import NodeCall, Operator, UnsupportedNodeError

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def pad_spatially(
    x: torch.Tensor,
    before: Sequence[int],
    after: Sequence[int],
    mode: str = "constant",
    fill: float | None = None,
) -> torch.Tensor:
    """Pad the last axes. torch lists the amounts from the last axis backwards."""
    amounts = [
        amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair
    ]
    return functional.pad(x, amounts, mode, fill) if any(amounts) else x


def over_space(
    x: torch.Tensor,
    changed: Sequence[bool],
    operator: Callable[[torch.Tensor, slice], torch.Tensor],
) -> torch.Tensor:
    """Apply an operator that torch has only for channels-first tensors, in either layout.

    `operator` gets the tensor, and the slice of the original axes that are spatial.
    """
    if x.ndim < 3 or changed[0] or (changed[1] and changed[-1]):
        raise UnsupportedNodeError
    if changed[1]:
        return operator(x.movedim(-1, 1), slice(1, -1)).movedim(1, -1)
    return operator(x, slice(2, None))


def _pad(call: NodeCall) -> torch.Tensor:
    x, amounts, mode = call.x, call.numbers(1, "pads"), call.take("mode", "constant")
    fill = next(iter(call.numbers(2, "value")), 0)
    before, after = [0] * x.ndim, [0] * x.ndim
    axes = call.numbers(3) or range(x.ndim)
    for index, axis in enumerate(axes):
        before[axis], after[axis] = amounts[index], amounts[index + len(axes)]
    changed = [any(pair) for pair in zip(before, after, strict=True)]
    if mode == "constant":
        return pad_spatially(x, before, after, fill=fill)
    if min(amounts) < 0:
        raise UnsupportedNodeError
    return over_space(
        x, changed, lambda x, space: pad_spatially(x, before[space], after[space], _PAD_MODES[mode])
    )


def _slice(call: NodeCall) -> torch.Tensor:
    x, starts, ends = call.x, call.numbers(1, "starts"), call.numbers(2, "ends")
    axes = call.numbers(3, "axes") or range(len(starts))
    steps = call.numbers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:
            raise UnsupportedNodeError
        if x.shape[axis] != call.exported[axis]:
            start, end = any_size.margins(call.exported[axis], start, end)
        # Not clamped, so that tracing sees a frozen crop that overruns a small input.
        x = torch.ops.aten.slice(x, axis, start, end, step)
    return x


def _split(call: NodeCall) -> Sequence[torch.Tensor]:
    axis = call.take("axis", 0)
    even = math.ceil(call.x.shape[axis] / call.take("num_outputs", call.output_count))
    parts: Sequence[torch.Tensor] = call.x.split(call.numbers(1, "split") or even, axis)
    return parts


def _gather(call: NodeCall) -> torch.Tensor:
    axis, indices = call.take("axis", 0), call.numbers(1)
    rank = np.ndim(call.constant(1))
    if rank == 0:
        return call.x.select(axis, indices[0])
    if rank > 1:
        raise UnsupportedNodeError
    return _picked(call.x, axis, np.mod(indices, call.x.shape[axis]))


def _picked(x: torch.Tensor, axis: int, indices: NDArray[Any]) -> torch.Tensor:
    return x.index_select(axis, torch.from_numpy(indices.flatten()).to(x.device))


def exported_target(shape: Sequence[int], target: Sequence[int]) -> list[int]:
    """Return what a Reshape's target means for a shape: 0 keeps a size, and -1 takes the rest."""
    sizes = [size or shape[axis] for axis, size in enumerate(target)]
    return [math.prod(shape) // -math.prod(sizes) if size == -1 else size for size in sizes]


def view(
    call: NodeCall, x: torch.Tensor, exported: Sequence[int], target: Sequence[int]
) -> torch.Tensor:
    """Reshape a tensor as the graph does one of the `exported` shape."""
    return x.reshape(any_size.viewed(exported, x.shape, target, call.context.joins))


def _reshape(call: NodeCall) -> torch.Tensor:
    if call.take("allowzero", 0) and 0 in call.numbers(1):
        raise UnsupportedNodeError
    return view(call, call.x, call.exported, exported_target(call.exported, call.numbers(1)))


def _expand(call: NodeCall) -> torch.Tensor:
    target = np.broadcast_shapes(call.exported, call.numbers(1))
    return call.x.expand(any_size.expanded(call.exported, target))


def _flatten(call: NodeCall) -> torch.Tensor:
    return call.x.reshape(math.prod(call.x.shape[: call.take("axis", 1)]), -1)


def _squeeze(call: NodeCall) -> torch.Tensor:
    x, axes = call.x, call.numbers(1, "axes")
    if any(x.shape[axis] != 1 for axis in axes):  # torch would pass over it
        raise ValueError(f"can't squeeze axes {axes} of the shape {list(x.shape)}")
    return x.squeeze(axes) if axes else x.squeeze()


def _unsqueeze(call: NodeCall) -> torch.Tensor:
    x, axes = call.x, call.numbers(1, "axes")
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _depth_to_space(call: NodeCall) -> torch.Tensor:
    x, side = call.x, call.take("blocksize")
    if call.take("mode", "DCR") == "DCR":  # torch's order of channels is the other one
        x = _picked(x, 1, np.arange(x.shape[1]).reshape(side**2, -1).T)
    return functional.pixel_shuffle(x, side)


def _space_to_depth(call: NodeCall) -> torch.Tensor:
    side = call.take("blocksize")
    x = functional.pixel_unshuffle(call.x, side)
    return _picked(x, 1, np.arange(x.shape[1]).reshape(-1, side**2).T)


OPERATORS: dict[str, Operator] = {
    "Concat": lambda call: torch.cat(call.tensors(), call.take("axis")),
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda call: call.x.repeat(call.numbers(1)),
    "Transpose": lambda call: call.x.permute(call.take("perm", [*range(call.x.ndim)][::-1])),
    "Unsqueeze": _unsqueeze,
}
