"""Cutting a region's cross-section into columns whose sweeps fit in memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from funlib.geometry import Coordinate, Roi

from blockpredict.engine.inference import Inference
from blockpredict.engine.sweep.layers import Layer
from blockpredict.engine.sweep.schedule import Box, Schedule, StepSize
from blockpredict.geometry.blocks import ceil_div, round_up
from blockpredict.geometry.tiling import MOST_ELEMENTS
from blockpredict.models.tracing.graph import Graph

# Fastest first. A thinner step costs less than another column, which computes its context again.
CPU_STEP_SIZES = (StepSize(2**17, 8, 2**12), StepSize(1, 4, 2**9), StepSize(1, 1, 1))
GPU_STEP_SIZES = (StepSize(2**23, 8, 2**16), StepSize(2**21, 4, 2**13), StepSize(1, 2, 1))
_NARROWEST = 8  # output voxels


@dataclass(frozen=True)
class Columns:
    """The columns of a region, which are swept one after the other."""

    rois: list[Roi]
    axis: int
    step_size: StepSize
    peak_values: float
    flops: float


class ColumnCutter:
    """Lays one model's sweeps over regions of one job's volume."""

    def __init__(
        self, inference: Inference, graph: Graph, layers: Sequence[Layer], on_cpu: bool
    ) -> None:
        self._inference, self._layers = inference, layers
        self._step_sizes = CPU_STEP_SIZES if on_cpu else GPU_STEP_SIZES
        axes = zip(inference.model.axes, inference.input_shape, strict=True)
        padded = [axis.size_for(axis.output_length(length) + axis.skip) for axis, length in axes]
        operands = (operand.node for layer in layers for operand in layer.operands)
        self._sizes = {node: graph.size(node, padded) for node in operands}
        self._skip = Coordinate(axis.skip for axis in inference.model.axes)

    def schedule(self, roi: Roi, axis: int, step_size: StepSize) -> Schedule:
        box = tuple(zip(roi.begin + self._skip, roi.end + self._skip, strict=True))
        return Schedule(self._layers, self._sizes, box, axis, step_size)

    def roi_of(self, box: Box) -> Roi:
        """Return the output voxels that a box of the last layer stands for."""
        return Roi([begin for begin, _ in box], [end - begin for begin, end in box]) - self._skip

    def cut(self, roi: Roi, most_values: float) -> Columns | None:
        """Return the fewest columns that fit, or None if even narrow ones do not."""
        axis, shape = self._axis_for(roi), list(roi.shape)
        while True:
            # In the middle, since a column at a face of the volume needs less context.
            middle = Roi(roi.begin + (roi.shape - Coordinate(shape)) // 2, shape)
            for step_size in self._step_sizes:
                schedule = self.schedule(middle, axis, step_size)
                peak = schedule.peak_values()
                if peak <= most_values and schedule.largest_tensor() <= MOST_ELEMENTS:
                    rois = _grid(roi, shape)
                    return Columns(rois, axis, step_size, peak, schedule.flops() * len(rois))
            if not self._narrow(shape, roi, axis):
                return None

    def _axis_for(self, roi: Roi) -> int:
        """Follow the slabs. Else take the longest axis, but x only if it is far longer."""
        inference = self._inference
        if inference.slab_rows and roi.shape[inference.slab_axis] > inference.slab_rows:
            return inference.slab_axis
        axes = zip(inference.model.axes, roi.shape, (1, 1, 0.5), strict=True)
        lengths = [(n / axis.scale + sum(axis.context)) * weight for axis, n, weight in axes]
        return lengths.index(max(lengths))

    def _narrow(self, shape: list[int], roi: Roi, axis: int) -> bool:
        """Narrow the columns where that adds least context. Return False if they can't be."""
        options = []
        for index, own in enumerate(self._inference.model.axes):
            context = float(sum(own.context) * own.scale)
            count = math.ceil(1.2 * ceil_div(roi.shape[index], shape[index]))
            side = round_up(ceil_div(roi.shape[index], count), own.output_step)
            side = min(side, round_up(shape[index], own.output_step) - own.output_step)
            if index != axis and side >= (_NARROWEST if context else 1):
                options.append((context / side, -side, index))
        if options:
            _, side, index = min(options)
            shape[index] = -side
        return bool(options)


def _grid(roi: Roi, shape: Sequence[int]) -> list[Roi]:
    corners = itertools.product(*map(range, roi.begin, roi.end, shape))
    return [Roi(corner, shape).intersect(roi) for corner in corners]
