"""Cutting a region's cross-section into columns whose sweeps fit in memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from funlib.geometry import Coordinate, Roi

from blockpredict.engine.inference import Inference
from blockpredict.engine.sweep.boxes import Box
from blockpredict.engine.sweep.call_shapes import GPU_CALL_FLOPS
from blockpredict.engine.sweep.layers import Layer
from blockpredict.engine.sweep.schedule import Schedule, StepSize
from blockpredict.geometry.blocks import ceil_div, round_up
from blockpredict.geometry.tiling import MOST_ELEMENTS
from blockpredict.models.tracing.graph import Graph

# Fastest first. A thinner step costs less than another column, which computes its context again.
CPU_STEP_SIZES = (StepSize(2**17, 8, 2**12), StepSize(1, 4, 2**9), StepSize(1, 1, 1))
GPU_STEP_SIZES = (
    StepSize(2**23, 8, 2**16, GPU_CALL_FLOPS),
    StepSize(2**21, 4, 2**13, GPU_CALL_FLOPS),
    StepSize(1, 2, 1, GPU_CALL_FLOPS),
)
_NARROWEST = 8  # output voxels
_SMALL_SECTION = 2**18


@dataclass(frozen=True)
class Columns:
    """The columns of a region, which are swept one after the other."""

    rois: list[Roi]
    axis: int
    step_size: StepSize
    peak_values: float
    flops: float
    usual: Schedule | None = None  # of a whole block's column, whose shapes a GPU keeps to


class ColumnCutter:
    """Lays one model's sweeps over regions of one job's volume."""

    def __init__(
        self, inference: Inference, graph: Graph, layers: Sequence[Layer], on_cpu: bool
    ) -> None:
        self._inference, self._layers, self._on_cpu = inference, layers, on_cpu
        self._step_sizes = CPU_STEP_SIZES if on_cpu else GPU_STEP_SIZES
        axes = zip(inference.model.axes, inference.input_shape, strict=True)
        padded = [axis.size_for(axis.output_length(length) + axis.skip) for axis, length in axes]
        nodes = (n for k in layers for n in (k.last, *(operand.node for operand in k.operands)))
        self.sizes = {node: graph.size(node, padded) for node in nodes}
        self._skip = Coordinate(axis.skip for axis in inference.model.axes)
        self._step = Coordinate(axis.output_step for axis in inference.model.axes)
        self._whole = Roi((0, 0, 0), self.sizes[layers[-1].last]) - self._skip

    def schedule(
        self, roi: Roi, axis: int, step_size: StepSize, usual: Schedule | None = None
    ) -> Schedule:
        """Return the sweep of a column, in the shapes of the `usual` one if that is given."""
        box = tuple(zip(roi.begin + self._skip, roi.end + self._skip, strict=True))
        own = Schedule(self._layers, self.sizes, box, axis, step_size)
        if usual is None:
            return own
        # Off the model's grid, a column of the same shape needs more of each layer.
        margin = Coordinate(n * (index != axis) for index, n in enumerate(self._step))
        while not usual.is_as_wide_as(own):
            shape = Coordinate(map(min, self.roi_of(usual.box).shape + margin, self._whole.shape))
            wider = self._in_the_middle(shape)
            usual, margin = self.schedule(wider, axis, usual.step_size), margin * 2
        shaped = Schedule(self._layers, self.sizes, box, axis, usual.step_size, usual)
        return shaped if shaped.largest_tensor() <= MOST_ELEMENTS else own

    def roi_of(self, box: Box) -> Roi:
        """Return the output voxels that a box of the last layer stands for."""
        return Roi([begin for begin, _ in box], [end - begin for begin, end in box]) - self._skip

    def cut(self, roi: Roi, most_values: float) -> Columns | None:
        """Return the fewest columns that fit, or None if even narrow ones do not.

        On a GPU they are those of a whole block, so that all regions have the same shapes.
        """
        inference = self._inference
        sides = map(min, inference.block_shape, inference.roi.shape)
        block = self._in_the_middle(Coordinate(map(max, sides, roi.shape - self._step)))
        usual = None if self._on_cpu else self._fewest(block, most_values)
        if usual is None:
            return self._fewest(roi, most_values)
        axis, step_size, column = usual.axis, usual.step_size, usual.rois[0].shape
        shape = [n if n < b else r for n, b, r in zip(column, block.shape, roi.shape, strict=True)]
        rois = _grid(roi, shape)
        flops = sum(self.schedule(own, axis, step_size).flops() for own in rois)
        middle = self.schedule(self._in_the_middle(column), axis, step_size)
        return Columns(rois, axis, step_size, usual.peak_values, flops, middle)

    def _in_the_middle(self, shape: Coordinate) -> Roi:
        """Return a region in the middle of the volume, placed on the model's grid as blocks are."""
        phase = self._inference.roi.begin % self._step
        begin = (self._whole.end - shape) // 2 // self._step * self._step + phase
        return Roi(map(max, self._whole.begin, map(min, begin, self._whole.end - shape)), shape)

    def _fewest(self, roi: Roi, most_values: float) -> Columns | None:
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
        sections, *sides = roi.shape
        if inference.model.ndim == 2 and sections >= 8 and math.prod(sides) <= _SMALL_SECTION:
            return 0  # whole sections take a fifth less time than strips of them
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
