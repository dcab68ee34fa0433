"""What each layer gives for a volume of one value, computed once and looked up for any box.

Along each axis a layer's result has three zones: a head and a tail, which see the volume's padding
or a layer's own, and between them a middle that repeats with the stride. So one period of the
middle stands for all of it, and the volume has at most 27 kinds of place.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blockpredict.engine.sweep.boxes import Box, corner, intersection, lengths
from blockpredict.engine.sweep.calls import Caller, Part, view_of
from blockpredict.engine.sweep.layers import Layer, Link
from blockpredict.engine.sweep.schedule import Call
from blockpredict.models.tracing.graph import Node, ReceptiveField

_MIDDLE = 1  # between the head and the tail
_Zone = tuple[int, ...]  # 0, 1 or 2 along z, y, x


class Blank(NamedTuple):
    """A padded input that has one value for each channel. Values are the bits of a float32."""

    volume: Box
    inside: tuple[int, ...]  # the channels of all inputs in turn
    outside: tuple[int, ...]


class BlankVolume:
    """The results of a model's layers for one blank input. Each zone is computed on first use."""

    def __init__(
        self,
        blank: Blank,
        layers: Sequence[Layer],
        inputs: Sequence[Node],
        caller: Caller,
        calls: Callable[[Layer, Box], list[Call]],
    ) -> None:
        self._blank, self._layers, self._caller, self._calls = blank, layers, caller, calls
        firsts = itertools.accumulate((node.channels for node in inputs), initial=0)
        self._first_channel = dict(zip(inputs, firsts, strict=False))
        self.middles: dict[Layer, Box] = {}
        self._periods: dict[Layer, list[int]] = {}
        grids: dict[Layer, list[int]] = {}  # the shifts of the input that only shift the result
        for layer in layers[:-1]:
            sources = [grids[link.source] for own in layer.operands for link in own.links]
            strides = layer.last.strides
            grids[layer] = list(map(math.lcm, (n.numerator for n in strides), *sources))
            self._periods[layer] = [int(n / s) for n, s in zip(grids[layer], strides, strict=True)]
            self.middles[layer] = tuple(self._middle(layer, axis) for axis in range(3))
        self._ranges = {layer: self._ranges_of(layer) for layer in self.middles}
        self._zones: dict[_Zone, dict[Layer, Tensor | None]] = {}

    def pieces(self, layer: Layer, box: Box) -> Iterator[tuple[Box, Tensor]]:
        """Yield the tensors that make up a box of a layer's result."""
        axes = [
            [
                (index, (max(first, begin), min(stop, end)), max(first, begin) - first)
                for index, (first, stop) in enumerate(ranges)
                if max(first, begin) < min(stop, end)
            ]
            for ranges, (begin, end) in zip(self._ranges[layer], box, strict=True)
        ]
        for choice in itertools.product(*axes):
            zone, own, firsts = zip(*choice, strict=True)
            values, sides = self._zone(layer, zone), lengths(own)
            # Heads and tails first, which shrink it. Then x, whose voxels are the slowest to copy.
            for axis in sorted((2, 1, 0), key=lambda i: zone[i] == _MIDDLE):
                values = _repeated(values, axis, firsts[axis], sides[axis])
            yield own, values.movedim((0, 1, 2), layer.last.dims)

    def _middle(self, layer: Layer, axis: int) -> tuple[int, int]:
        """Return the range in which a layer repeats. If that is under a period, all is head."""
        first, stop = 0, (size := self._caller.sizes[layer.last][axis])
        if layer.first.kind == "input" and self._blank.inside != self._blank.outside:
            first, stop = self._blank.volume[axis]
        for operand in layer.operands:
            for link in operand.links:
                begin, end = (n - link.offset[axis] for n in self.middles[link.source][axis])
                begin, end = max(begin, 0), min(end, self._caller.sizes[operand.node][axis])
                own = _made_from(layer.first.receptive_fields[axis], begin, end, size)
                first, stop = max(first, own[0]), min(stop, own[1])
        return (first, stop) if stop - first >= self._periods[layer][axis] else (size, size)

    def _ranges_of(self, layer: Layer) -> list[Box]:
        """Return the head, middle and tail of each axis."""
        axes = zip(self.middles[layer], self._caller.sizes[layer.last], strict=True)
        return [((0, first), (first, stop), (stop, size)) for (first, stop), size in axes]

    def _box_of(self, layer: Layer, zone: _Zone) -> Box:
        """Return the box that stands for a zone."""
        box = []
        for ranges, index, period in zip(
            self._ranges[layer], zone, self._periods[layer], strict=True
        ):
            begin, end = ranges[index]
            box.append((begin, min(end, begin + period) if index == _MIDDLE else end))
        return tuple(box)

    def _zone(self, layer: Layer, zone: _Zone) -> Tensor:
        """Return a zone's box, with z, y and x as its first axes."""
        known = self._zones.setdefault(zone, {})
        while layer not in known:  # in order, since a deep net would be too deep for recursion
            earlier = self._layers[len(known)]
            box = self._box_of(earlier, zone)
            known[earlier] = self._computed(earlier, box) if all(lengths(box)) else None
        values = known[layer]
        assert values is not None
        return values

    def _computed(self, layer: Layer, box: Box) -> Tensor:
        caller, dims = self._caller, layer.last.dims
        if layer.first.kind == "input":
            parts = [(box, caller.operations[layer].finish(self._input(layer.first, box)))]
        else:
            parts = [
                (own, caller.run(layer, own, caller.inputs(layer, own, self._parts_on, shape)))
                for own, shape in self._calls(layer, box)
            ]
        whole = caller.allocate(layer.last, lengths(box), parts[0][1].dtype)
        for own, values in parts:
            view_of(whole, dims, corner(box), own).copy_(values)
        return whole.movedim(dims, (0, 1, 2)).contiguous()

    def _parts_on(self, link: Link) -> list[Part]:
        whole = tuple((0, size) for size in self._caller.sizes[link.source.last])
        return [Part(whole, functools.partial(self.pieces, link.source))]

    def _input(self, node: Node, box: Box) -> Tensor:
        blank, first = self._blank, self._first_channel[node]
        bits = blank.inside if intersection(box, blank.volume) else blank.outside
        channels = torch.tensor(bits[first : first + node.channels], dtype=torch.int32)
        values = self._caller.allocate(node, lengths(box), torch.float32)
        values.movedim(1, -1).copy_(channels.view(torch.float32).to(values.device))
        return values


def _made_from(field: ReceptiveField, begin: int, end: int, size: int) -> tuple[int, int]:
    """Return the outputs, of `size`, that depend only on the inputs from `begin` to `end`."""
    first = bisect.bisect_left(range(size), begin, key=field.start)
    return first, bisect.bisect_right(range(1, size + 1), end, key=field.stop)


def _repeated(values: Tensor, axis: int, first: int, length: int) -> Tensor:
    """Return a range of a tensor that repeats without end along an axis."""
    period = values.shape[axis]
    if (first := first % period) + length <= period:
        return values if length == period else values.narrow(axis, first, length)
    if period == 1 and axis < 2:  # along x, that would make a slow copy
        return values.expand([length if own == axis else -1 for own in range(values.ndim)])
    return values.index_select(axis, _cycle(first, length, period, values.device))


@functools.lru_cache(1024)
def _cycle(first: int, length: int, period: int, device: torch.device) -> Tensor:
    return torch.arange(first, first + length, device=device) % period
