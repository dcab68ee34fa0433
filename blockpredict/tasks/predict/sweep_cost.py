"""What a sweep will cost, from the schedules that a worker will make."""

import functools
import math
from collections.abc import Sequence

from funlib.geometry import Roi

from blockpredict.engine.inference import Inference
from blockpredict.engine.sweep.columns import ColumnCutter
from blockpredict.engine.sweep.layers import layers_of
from blockpredict.engine.sweep.schedule import THINNEST, Schedule
from blockpredict.geometry.blocks import Triple, ceil_div, round_up, triple
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.geometry.receptive_field import Span, Tile
from blockpredict.geometry.tiling import MOST_ELEMENTS, Tiling
from blockpredict.models.tracing.graph import Graph

_MOST_COLUMNS = 32  # that are scheduled, and stand for the others
_NARROWING = 1.4  # coarser than a worker's, since many blocks are weighed


def planned_columns(inference: Inference, region: Roi, room: int, on_cpu: bool) -> Tiling | None:
    """Return the columns of a region as tiles, with one member's FLOPs. None if none fit."""
    model = inference.model
    graph = Graph.from_outline(model.outline, model.members)
    cutter = ColumnCutter(inference, graph, layers_of(graph), on_cpu)
    if not (columns := cutter.cut(region, room * model.cost.values_per_voxel)):
        return None
    sample = columns.rois[:: ceil_div(len(columns.rois), _MOST_COLUMNS)]
    schedules = [cutter.schedule(roi, columns.axis, columns.step_size) for roi in sample]
    flops = sum(_flops(own, model, model.members) for own in schedules)
    ranges = (zip(roi.begin, roi.end, strict=True) for roi in columns.rois)
    return Tiling(
        tiles=[Tile(tuple(Span(a, b - a, a, a, b) for a, b in own)) for own in ranges],
        shape=max(map(_input_shape, schedules), key=math.prod),
        flops=flops * region.size / sum(roi.size for roi in sample),
        footprint=math.ceil(columns.peak_values / model.cost.values_per_voxel),
    )


class SweepCost:
    """The cost of one member's sweep through blocks of any shape, in the middle of one volume."""

    def __init__(self, model: ModelInfo, input_shape: Sequence[int]) -> None:
        graph, axes = Graph.from_outline(model.outline), model.axes
        self._model, self._layers = model, layers_of(graph)
        self._lengths = [a.output_length(n) for a, n in zip(axes, input_shape, strict=True)]
        padded = [a.size_for(n + a.skip) for a, n in zip(axes, self._lengths, strict=True)]
        self._sizes = {node: graph.size(node, padded) for node in graph.nodes}
        self._sizes[self._layers[-1].last] = self._sizes[graph.outputs[0][0]]
        self._schedule = functools.cache(self._new_schedule)
        self._peak = functools.cache(self._new_peak)

    def __repr__(self) -> str:
        return f"SweepCost({self._model!r}, {self._lengths})"

    def flops(self, block: Triple, axis: int) -> float:
        """Return the FLOPs of a block that is swept whole, along an axis."""
        return _flops(self._schedule(block, axis), self._model, 1)

    def fits(self, block: Triple, axis: int, room: int) -> bool:
        """Whether all members sweep a block whole within a footprint, in the thinnest steps."""
        return self._peak(block, axis) <= room * self._model.cost.values_per_voxel

    def flops_in_columns(self, block: Triple, axis: int, room: int) -> float:
        """Return a block's FLOPs in columns that fit, or else in the narrowest."""
        axes, column = self._model.axes, list(block)
        while not self.fits(triple(column), axis, room):
            wide = [i for i in range(3) if i != axis and column[i] > axes[i].output_step]
            if not wide:
                break
            i = min(wide, key=lambda i: (sum(axes[i].context) * axes[i].scale + 1) / column[i])
            count, step = math.ceil(_NARROWING * block[i] / column[i]), axes[i].output_step
            column[i] = min(round_up(ceil_div(block[i], count), step), column[i] - 1) // step * step
        return self.flops(triple(column), axis) * math.prod(block) / math.prod(column)

    def _new_peak(self, block: Triple, axis: int) -> float:
        schedule = self._schedule(block, axis)
        is_allowed = schedule.largest_tensor() <= MOST_ELEMENTS
        return schedule.peak_values() * self._model.members if is_allowed else math.inf

    def _new_schedule(self, block: Triple, axis: int) -> Schedule:
        box = []
        for own, length, side in zip(self._model.axes, self._lengths, block, strict=True):
            begin = (ceil_div(length, side) - 1) // 2 * side // own.output_step * own.output_step
            box.append((own.skip + begin, own.skip + min(length, begin + side)))
        return Schedule(self._layers, self._sizes, tuple(box), axis, THINNEST)


def _input_shape(schedule: Schedule) -> Triple:
    return triple([end - begin for begin, end in schedule.input_box])


def _flops(schedule: Schedule, model: ModelInfo, members: int) -> float:
    """Return one member's FLOPs. A model with no convolutions counts its operators, as on tiles."""
    return schedule.flops() / members or float(model.cost.flops(_input_shape(schedule)))
