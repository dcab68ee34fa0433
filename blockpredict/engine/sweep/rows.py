"""Carrying out a schedule: each layer's rows are computed once, and kept until their last use."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from blockpredict.engine.sweep.layers import Layer, Link, Operand
from blockpredict.engine.sweep.operations import Operation
from blockpredict.engine.sweep.schedule import Box, Schedule, needed, with_rows
from blockpredict.models.tracing.graph import Node

# Returns a box of one of the model's inputs, normalised.
ReadInput = Callable[[Node, Box], Tensor]
PartialResult = tuple[Box, Tensor]


class Sweep:
    """The state of one sweep: how far each layer is, and the rows that wait on each link."""

    def __init__(
        self,
        schedule: Schedule,
        operations: Mapping[Layer, Operation],
        read: ReadInput,
        device: torch.device,
    ) -> None:
        self._schedule, self._operations, self._read = schedule, operations, read
        self._axis, self._device = schedule.axis, device
        self._done = {layer: box[schedule.axis][0] for layer, box in schedule.boxes.items()}
        self._waiting: dict[Link, list[PartialResult]] = {link: [] for link in schedule.used}
        self._readers: dict[Layer, list[Link]] = {layer: [] for layer in schedule.layers}
        for link in schedule.used:
            self._readers[link.source].append(link)

    def advance(self, step: int) -> tuple[Box, list[Tensor]] | None:
        """Do one step. Return the new rows of the model's outputs, if there are any."""
        schedule, end = self._schedule, self._schedule.layers[-1]
        for layer in schedule.layers:
            begin, self._done[layer] = self._done[layer], schedule.rows_done(layer, step)
            if begin < self._done[layer]:
                box = with_rows(schedule.boxes[layer], self._axis, begin, self._done[layer])
                if layer is end:
                    return box, self._take_inputs(layer, box, None)
                self._hand_on(layer, box, self._compute(layer, box))
        return None

    def _compute(self, layer: Layer, box: Box) -> Tensor:
        operation, node = self._operations[layer], layer.first
        if node.kind == "input":
            return operation.finish(self._read(node, box))
        result = operation.start(self._take_inputs(layer, box, operation.dtype))
        need = needed(layer, layer.operands[0], box, self._schedule.sizes)
        origin = [
            receptive_field.origin(first)
            for receptive_field, (first, _) in zip(node.receptive_fields, need, strict=True)
        ]
        return operation.finish(_part(result, node.dims, origin, box))

    def _hand_on(self, layer: Layer, box: Box, result: Tensor) -> None:
        for link in self._readers[layer]:
            if shared := _intersection(box, self._schedule.used[link]):
                part = _part(result, layer.last.dims, _corner(box), shared)
                self._waiting[link].append((_shifted(shared, link.offset), part))

    def _take_inputs(self, layer: Layer, box: Box, dtype: torch.dtype | None) -> list[Tensor]:
        """Return a layer's inputs for some rows, and drop the rows that it will not need again."""
        sizes, axis, inputs = self._schedule.sizes, self._axis, []
        done, end = box[axis][1], self._schedule.boxes[layer][axis][1]
        for operand in layer.operands:
            need = needed(layer, operand, box, sizes)
            inputs.append(self._gather(operand, need, layer.first.fill, dtype))
            size = sizes[operand.node][axis]
            first = (
                layer.first.receptive_fields[axis].needs(done, done + 1, size)[0]
                if done < end
                else size
            )
            for link in operand.links:
                self._drop_before(link, first)
        return inputs

    def _gather(self, operand: Operand, box: Box, fill: float, dtype: torch.dtype | None) -> Tensor:
        """Return a box of an operand. One copy joins its rows and channels, crops and pads it."""
        node = operand.node
        parts = [
            (link, shared, _part(partial, node.dims, _corner(own), shared))
            for link in operand.links
            for own, partial in self._waiting[link]
            if (shared := _intersection(own, box))
        ]
        if len(parts) == len(operand.links) == 1 and parts[0][1] == box:
            return parts[0][2].to(dtype or parts[0][2].dtype)
        dtypes = [part.dtype for _, _, part in parts] or [node.dtype]
        window = self._allocate(node, box, dtype or functools.reduce(torch.promote_types, dtypes))
        sizes = self._schedule.sizes[node]
        for dim, (begin, end), size in zip(node.dims, box, sizes, strict=True):
            if begin < 0:
                window.narrow(dim, 0, min(end, 0) - begin).fill_(fill)
            if end > size:
                window.narrow(dim, max(begin, size) - begin, end - max(begin, size)).fill_(fill)
        for link, shared, part in parts:
            place = _part(window, node.dims, _corner(box), shared)
            if len(operand.links) > 1:
                place = place.narrow(1, link.channel, part.shape[1])
            place.copy_(part)
        return window

    def _allocate(self, node: Node, box: Box, dtype: torch.dtype) -> Tensor:
        shape = [1, *node.shape[1:]]
        for dim, (begin, end) in zip(node.dims, box, strict=True):
            shape[dim] = end - begin
        if not node.is_standard:
            return torch.empty(shape, dtype=dtype, device=self._device)
        shape.append(shape.pop(1))
        return torch.empty(shape, dtype=dtype, device=self._device).movedim(-1, 1)

    def _drop_before(self, link: Link, first: int) -> None:
        kept, axis = [], self._axis
        for box, partial in self._waiting[link]:
            begin, end = box[axis]
            if end > first:
                rest = with_rows(box, axis, max(begin, first), end)
                part = _part(partial, link.source.last.dims, _corner(box), rest)
                # A view would keep all of its part in memory.
                is_small = 2 * part.nbytes <= part.untyped_storage().nbytes()
                kept.append((rest, part.clone() if is_small else part))
        self._waiting[link] = kept


def _part(tensor: Tensor, dims: Sequence[int], corner: Sequence[int], box: Box) -> Tensor:
    """Return a view of `box` in a tensor that starts at `corner`."""
    for dim, first, (begin, end) in zip(dims, corner, box, strict=True):
        if begin != first or end - begin != tensor.shape[dim]:
            tensor = tensor.narrow(dim, begin - first, end - begin)
    return tensor


def _corner(box: Box) -> list[int]:
    return [begin for begin, _ in box]


def _shifted(box: Box, offset: Sequence[int]) -> Box:
    return tuple((begin - n, end - n) for (begin, end), n in zip(box, offset, strict=True))


def _intersection(first: Box, second: Box) -> Box | None:
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return shared if all(begin < end for begin, end in shared) else None
