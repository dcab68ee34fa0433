"""Carrying out a schedule: each layer's rows are computed once, and kept until their last use."""

import functools
from collections.abc import Callable

from torch import Tensor

from blockpredict.engine.sweep.blank_volume import BlankVolume
from blockpredict.engine.sweep.boxes import Box, corner, intersection, with_rows
from blockpredict.engine.sweep.calls import Caller, Part, view_of
from blockpredict.engine.sweep.layers import Layer, Link
from blockpredict.engine.sweep.schedule import Schedule
from blockpredict.models.tracing.graph import Node

# Returns a box of one of the model's inputs, normalised.
ReadInput = Callable[[Node, Box], Tensor]
# Cuts a box of a layer into the boxes to compute, and those that a blank volume has too.
FindBlank = Callable[[Layer, Box], tuple[list[Box], list[tuple[Box, BlankVolume]]]]


class Sweep:
    """The state of one sweep: how far each layer is, and the rows that wait on each link."""

    def __init__(
        self, schedule: Schedule, caller: Caller, read: ReadInput, find_blank: FindBlank
    ) -> None:
        self._schedule, self._caller, self._read = schedule, caller, read
        self._axis, self._find_blank = schedule.axis, find_blank
        self._done = {layer: box[schedule.axis][0] for layer, box in schedule.boxes.items()}
        self._waiting: dict[Link, list[Part]] = {link: [] for link in schedule.used}
        self._readers: dict[Layer, list[Link]] = {layer: [] for layer in schedule.layers}
        for link in schedule.used:
            self._readers[link.source].append(link)

    def advance(self, step: int) -> tuple[Box, list[Tensor]] | None:
        """Do one step. Return the new rows of the model's outputs, if there are any."""
        schedule, end = self._schedule, self._schedule.layers[-1]
        for layer in schedule.layers:
            begin, self._done[layer] = self._done[layer], schedule.rows_done(layer, step)
            if begin >= self._done[layer]:
                continue
            box = with_rows(schedule.boxes[layer], self._axis, begin, self._done[layer])
            if layer is end:
                outputs = self._caller.inputs(layer, box, self._waiting.__getitem__)
                self._drop_used(layer)
                return box, outputs
            if layer.first.kind == "input":
                finish = self._caller.operations[layer].finish
                self._hand_on(layer, Part(box, finish(self._read(layer.first, box))))
            else:
                self._compute(layer, box)
        return None

    def _compute(self, layer: Layer, box: Box) -> None:
        computed, blank = self._find_blank(layer, box)
        for own, volume in blank:
            self._hand_on(layer, Part(own, functools.partial(volume.pieces, layer)))
        calls = [call for own in computed for call in self._schedule.calls(layer, own)]
        if not calls:
            self._drop_used(layer)
        for number, (own, shape) in enumerate(calls, 1):
            inputs = self._caller.inputs(layer, own, self._waiting.__getitem__, shape)
            if number == len(calls):
                self._drop_used(layer)
            self._hand_on(layer, Part(own, self._caller.run(layer, own, inputs)))

    def _hand_on(self, layer: Layer, part: Part) -> None:
        for link in self._readers[layer]:
            if shared := intersection(part.box, self._schedule.used[link]):
                self._waiting[link].append(_cropped(part, layer, shared))

    def _drop_used(self, layer: Layer) -> None:
        """Drop the rows that a layer will not need again."""
        axis, done = self._axis, self._done[layer]
        for operand in layer.operands:
            first = size = self._schedule.sizes[operand.node][axis]
            if done < self._schedule.boxes[layer][axis][1]:
                first = layer.first.receptive_fields[axis].needs(done, done + 1, size)[0]
            for link in operand.links:
                self._drop_before(link, first + link.offset[axis])

    def _drop_before(self, link: Link, first: int) -> None:
        kept, axis = [], self._axis
        for part in self._waiting[link]:
            begin, end = part.box[axis]
            if end > first:
                rest = with_rows(part.box, axis, max(begin, first), end)
                values = _cropped(part, link.source, rest).values
                # A view would keep all of its part in memory.
                if isinstance(values, Tensor) and _is_small_view(values):
                    values = values.clone()
                kept.append(Part(rest, values))
        self._waiting[link] = kept


def _cropped(part: Part, layer: Layer, box: Box) -> Part:
    if isinstance(part.values, Tensor):
        return Part(box, view_of(part.values, layer.last.dims, corner(part.box), box))
    return Part(box, part.values)


def _is_small_view(values: Tensor) -> bool:
    return 2 * values.nbytes <= values.untyped_storage().nbytes()
