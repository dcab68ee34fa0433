"""Running a layer on a box, given the parts of its operands."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from blockpredict.engine.sweep.boxes import Box, corner, intersection, lengths, shifted
from blockpredict.engine.sweep.layers import Layer, Link, Operand
from blockpredict.engine.sweep.operations import Operation
from blockpredict.engine.sweep.schedule import Sizes, needed
from blockpredict.models.tracing.graph import Node

# Yields the tensors that make up a box of a layer's result. They must not be changed.
Lookup = Callable[[Box], Iterable[tuple[Box, Tensor]]]


class Part(NamedTuple):
    """A box of a layer's result: computed, or to be looked up when it is needed."""

    box: Box
    values: Tensor | Lookup


PartsOn = Callable[[Link], Iterable[Part]]


@dataclass(frozen=True)
class Caller:
    """Gathers the inputs of a model's layers, and calls their operations."""

    operations: Mapping[Layer, Operation]
    sizes: Sizes
    device: torch.device

    def inputs(
        self, layer: Layer, box: Box, parts_on: PartsOn, shape: Sequence[int] | None = None
    ) -> list[Tensor]:
        """Return a layer's inputs for a box. With `shape`, zeros fill them up to such a box's."""
        dtype = self.operations[layer].dtype if layer in self.operations else None
        fields, inputs = layer.first.receptive_fields, []
        for operand in layer.operands:
            need = needed(layer, operand, box, self.sizes)
            sides = lengths(need)
            if shape:  # at any phase of an upsampling
                sides = tuple(
                    max(own.stop(i + n) - own.start(i) for i in range(own.window.stride))
                    for own, n in zip(fields, shape, strict=True)
                )
            inputs.append(self._gather(operand, need, sides, parts_on, layer.first.fill, dtype))
        return inputs

    def run(self, layer: Layer, box: Box, inputs: list[Tensor]) -> Tensor:
        """Return a box of a layer's result. This empties `inputs`, to free their memory early."""
        operation, node = self.operations[layer], layer.first
        result = operation.start(inputs)
        inputs.clear()
        firsts = corner(needed(layer, layer.operands[0], box, self.sizes))
        origin = [own.origin(n) for own, n in zip(node.receptive_fields, firsts, strict=True)]
        return operation.finish(view_of(result, node.dims, origin, box))

    def _gather(
        self,
        operand: Operand,
        box: Box,
        sides: Sequence[int],
        parts_on: PartsOn,
        fill: float,
        dtype: torch.dtype | None,
    ) -> Tensor:
        """Return a box of an operand. One copy joins its parts and channels, crops and pads it."""
        node, sizes = operand.node, self.sizes[operand.node]
        inside = intersection(box, tuple((0, size) for size in sizes))
        pieces, is_computed = list[tuple[Link, Box, Tensor]](), True
        for link in operand.links if inside else ():
            assert inside
            wanted = shifted(inside, link.offset)
            for own, values in parts_on(link):
                if not (shared := intersection(own, wanted)):
                    continue
                if isinstance(values, Tensor):
                    pieces.append((link, shared, view_of(values, node.dims, corner(own), shared)))
                else:
                    pieces += [(link, *piece) for piece in values(shared)]
                    is_computed = False
        if is_computed and len(pieces) == len(operand.links) == 1:
            _, shared, only = pieces[0]
            if lengths(shared) == tuple(sides):
                return only.to(dtype or only.dtype)
        dtypes = [piece.dtype for _, _, piece in pieces] or [node.dtype]
        window = self.allocate(node, sides, dtype or functools.reduce(torch.promote_types, dtypes))
        for dim, (begin, end), side, size in zip(node.dims, box, sides, sizes, strict=True):
            if begin < 0:
                window.narrow(dim, 0, min(end, 0) - begin).fill_(fill)
            if (stop := max(begin, min(end, size)) - begin) < side:
                window.narrow(dim, stop, side - stop).fill_(fill)
        for link, shared, piece in pieces:
            place = view_of(window, node.dims, corner(shifted(box, link.offset)), shared)
            if len(operand.links) > 1:
                place = place.narrow(1, link.channel, piece.shape[1])
            place.copy_(piece)
        return window

    def allocate(self, node: Node, sides: Sequence[int], dtype: torch.dtype) -> Tensor:
        shape = [1, *node.shape[1:]]
        for dim, side in zip(node.dims, sides, strict=True):
            shape[dim] = side
        if not node.is_standard:
            return torch.empty(shape, dtype=dtype, device=self.device)
        shape.append(shape.pop(1))
        return torch.empty(shape, dtype=dtype, device=self.device).movedim(-1, 1)


def view_of(tensor: Tensor, dims: Sequence[int], origin: Sequence[int], box: Box) -> Tensor:
    """Return a view of `box` in a tensor that starts at `origin`."""
    for dim, first, (begin, end) in zip(dims, origin, box, strict=True):
        if begin != first or end - begin != tensor.shape[dim]:
            tensor = tensor.narrow(dim, begin - first, end - begin)
    return tensor
