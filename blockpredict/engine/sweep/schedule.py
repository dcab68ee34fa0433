"""Which voxels each layer computes for a box of the output, and at which step of the sweep.

Every layer is indexed as in one pass over the whole volume. So it pads only at the volume's faces,
and computes only what the box depends on: nothing that a later crop would throw away.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from blockpredict.engine.sweep import call_shapes
from blockpredict.engine.sweep.boxes import Box, area, lengths, union, with_rows
from blockpredict.engine.sweep.layers import Layer, Link, Operand
from blockpredict.geometry.blocks import ceil_div, round_up
from blockpredict.models.tracing.graph import Node

Call = tuple[Box, tuple[int, ...] | None]  # what it computes, and the shape that it is padded to
Sizes = Mapping[Node, tuple[int, ...]]  # in the pass over the whole volume

# A layer's input and output are each held about twice: in parts, and as the kernel lays them out.
_COPIES_IN_A_CALL = 2.5
# Kept rows may be a view of a larger part.
_SLACK_IN_KEPT_ROWS = 1.3


@dataclass(frozen=True)
class StepSize:
    """The least that is worth a call of a kernel."""

    step_voxels: int  # input voxels in a step
    rows: int  # of a convolution's result
    voxels: int  # of a convolution's result
    call_flops: float = call_shapes.CPU_CALL_FLOPS  # that take as long as a call by itself


THINNEST = StepSize(1, 1, 1)


def needed(layer: Layer, operand: Operand, box: Box, sizes: Sizes) -> Box:
    """Return the box of an operand, with any padding, on which a layer runs to compute `box`."""
    axes = zip(layer.first.receptive_fields, box, sizes[operand.node], strict=True)
    return tuple(
        receptive_field.needs(begin, end, size) for receptive_field, (begin, end), size in axes
    )


class Schedule:
    """The sweep of one box along one axis.

    A layer runs at each step that is a multiple of its period, and has then computed its rows up to
    `lead + step * speed`. Coarse layers have long periods, so that each call has enough to do.
    Given a `usual` schedule, it keeps that one's pace, and its convolutions keep to few shapes.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        sizes: Sizes,
        box: Box,
        axis: int,
        step_size: StepSize,
        usual: "Schedule | None" = None,
    ):
        self.layers, self.sizes, self.box, self.axis = layers, sizes, box, axis
        self.step_size, self.usual = step_size, usual
        self.boxes: dict[Layer, Box] = {layers[-1]: box}
        self.used: dict[Link, Box] = {}  # the part of its source that each link carries
        for layer in reversed(layers):
            self._pass_need_on(layer)
        self.input_box = union([self.boxes[own] for own in layers if own.first.kind == "input"])
        self._speed: Mapping[Layer, int] = usual._speed if usual else self._speeds()
        self._period: Mapping[Layer, int] = (
            usual._period if usual else {layer: self._period_for(layer) for layer in layers}
        )
        self._overheads = {k: call_shapes.overhead_voxels(k, step_size.call_flops) for k in layers}
        self._shapes = {
            layer: call_shapes.shapes_from(lengths(usual._full_call(layer)), axis)
            for layer in layers
            if usual and layer.first.kind == "convolution"
        }
        self._lead = {layers[-1]: box[axis][0]}
        for layer in reversed(layers):
            self._pass_lead_on(layer)
        first = min((self.boxes[k][axis][0] - self._lead[k]) // self._speed[k] for k in layers)
        last = ceil_div(box[axis][1] - box[axis][0], self._speed[layers[-1]])
        self.steps = range(first + 1, last + 1)

    @property
    def cycle_rows(self) -> int:
        """The output rows after which every layer has run again."""
        return max(self._period.values()) * self._speed[self.layers[-1]]

    def rows_done(self, layer: Layer, step: int) -> int:
        """Return the end of the rows that a layer has computed after a step."""
        begin, end = self.boxes[layer][self.axis]
        reached = self._lead[layer] + (step - step % self._period[layer]) * self._speed[layer]
        return min(end, max(begin, reached))

    def calls(self, layer: Layer, box: Box) -> list[Call]:
        """Return the calls that compute a box of a layer."""
        if layer not in self._shapes:
            return [(box, None)]
        _, shape = self._cheapest_shape(layer, box)
        ranges = (
            [(first, min(end, first + side)) for first in range(begin, end, side)]
            for (begin, end), side in zip(box, shape, strict=True)
        )
        return [(own, shape) for own in itertools.product(*ranges)]

    def cost(self, layer: Layer, box: Box) -> float:
        """Estimate the time of those calls, in the layer's voxels."""
        return self._cheapest_shape(layer, box)[0]

    def is_as_wide_as(self, other: "Schedule") -> bool:
        """Whether no convolution of another schedule has a longer side across the sweep."""
        return all(
            own >= others or axis == self.axis
            for layer in self.layers
            if layer.first.kind == "convolution"
            for axis, (own, others) in enumerate(
                zip(lengths(self.boxes[layer]), lengths(other.boxes[layer]), strict=True)
            )
        )

    def flops(self) -> float:
        """Return the arithmetic of the convolutions."""
        return sum(
            layer.flops_per_voxel * math.prod(end - begin for begin, end in box)
            for layer, box in self.boxes.items()
        )

    def largest_tensor(self) -> int:
        return max(map(max, self._largest_calls()))

    def peak_values(self) -> float:
        """Estimate the most values that are held at once."""
        kept, axis = 0, self.axis
        for layer in self.layers:
            start = layer.first.receptive_fields[axis].start(self._lead[layer])
            for link in (link for operand in layer.operands for link in operand.links):
                source, (begin, end) = link.source, self.used[link][axis]
                waiting = max(0, self._period[layer] - self._period[source]) * self._speed[source]
                rows = min(end - begin, self._lead[source] - link.offset[axis] - start + waiting)
                kept += max(0, rows) * area(self.used[link], axis) * source.last.channels
        return _SLACK_IN_KEPT_ROWS * kept + _COPIES_IN_A_CALL * max(map(sum, self._largest_calls()))

    def _cheapest_shape(self, layer: Layer, box: Box) -> tuple[float, tuple[int, ...]]:
        sides, overhead = lengths(box), self._overheads[layer]
        if not (shapes := self._shapes.get(layer)):
            return math.prod(sides) + overhead, sides
        return min((call_shapes.cost_in(shape, sides, overhead), shape) for shape in shapes)

    def _full_call(self, layer: Layer) -> Box:
        """Return a box with as many rows as a layer computes at once."""
        begin, end = self.boxes[layer][self.axis]
        end = min(end, begin + self._period[layer] * self._speed[layer])
        return with_rows(self.boxes[layer], self.axis, begin, end)

    def _largest_calls(self) -> Iterator[list[int]]:
        """Yield, for each layer, the number of values in each tensor of its largest call."""
        for layer in self.layers:
            partial = self._full_call(layer)
            _, shape = self._cheapest_shape(layer, partial)
            partial = tuple((a, a + n) for (a, _), n in zip(partial, shape, strict=True))
            tensors = [(needed(layer, o, partial, self.sizes), o.node) for o in layer.operands]
            tensors.append((partial, max(layer.nodes, key=lambda node: node.channels)))
            yield [node.channels * math.prod(b - a for a, b in own) for own, node in tensors]

    def _pass_need_on(self, layer: Layer) -> None:
        for operand in layer.operands:
            need = needed(layer, operand, self.boxes[layer], self.sizes)
            # At least one voxel, even if the layer needs only padding.
            inside = [
                (min(max(begin, 0), size - 1), max(min(end, size), 1))
                for (begin, end), size in zip(need, self.sizes[operand.node], strict=True)
            ]
            for link in operand.links:
                used = tuple((a + n, b + n) for (a, b), n in zip(inside, link.offset, strict=True))
                self.used[link] = used
                self.boxes[link.source] = union([used, self.boxes.get(link.source, used)])

    def _speeds(self) -> dict[Layer, int]:
        axis, step_size, box = self.axis, self.step_size, self.input_box
        grid = math.lcm(*(layer.last.strides[axis].numerator for layer in self.layers))
        rows = max(step_size.rows, ceil_div(step_size.step_voxels, area(box, axis)))
        rows = round_up(min(rows, lengths(box)[axis]), grid)
        return {layer: int(rows / layer.last.strides[axis]) for layer in self.layers}

    def _period_for(self, layer: Layer) -> int:
        """Return a power of two, so that of any two periods one divides the other."""
        if layer.first.kind != "convolution":
            return 1
        box, step_size = self.boxes[layer], self.step_size
        rows = max(step_size.rows, ceil_div(step_size.voxels, area(box, self.axis)))
        rows = min(rows, box[self.axis][1] - box[self.axis][0])
        return 1 << (ceil_div(rows, self._speed[layer]) - 1).bit_length()

    def _pass_lead_on(self, layer: Layer) -> None:
        receptive_field = layer.first.receptive_fields[self.axis]
        if receptive_field.spreads:  # end on an input row's edge, so that no row is spread twice
            self._lead[layer] += (
                -(self._lead[layer] + receptive_field.window.padding)
                % receptive_field.window.stride
            )
        stop = receptive_field.stop(self._lead[layer])
        if receptive_field.pads_itself:
            stop += max(0, receptive_field.least - receptive_field.stop(1))
        for link in (link for operand in layer.operands for link in operand.links):
            source = link.source
            idle = max(0, self._period[source] - self._period[layer])
            lead = stop + link.offset[self.axis] + idle * self._speed[source]
            self._lead[source] = max(lead, self._lead.get(source, lead))
