"""A GPU's convolutions keep to a few shapes, whatever part of a block the mask leaves."""

import math

import numpy as np
from funlib.geometry import Roi

from blockpredict.engine.sweep import columns
from blockpredict.engine.sweep.boxes import lengths, with_rows
from blockpredict.engine.sweep.call_shapes import SHAPES_FOR_A_LAYER
from blockpredict.engine.sweep.layers import layers_of
from blockpredict.engine.sweep.schedule import StepSize
from tests.engines import Engine
from tests.jobs import noise


def calls_of(schedule):
    """Each convolution's calls, as the layer, the shape that it runs in and the voxels kept."""
    for layer in schedule.layers:
        done = schedule.boxes[layer][schedule.axis][0]
        for step in schedule.steps if layer.first.kind == "convolution" else ():
            begin, done = done, schedule.rows_done(layer, step)
            if begin < done:
                box = with_rows(schedule.boxes[layer], schedule.axis, begin, done)
                for own, shape in schedule.calls(layer, box):
                    yield layer, shape, math.prod(lengths(own))


def test_any_parts_of_blocks_take_five_shapes_a_layer_and_whole_ones_waste_little(job, monkeypatch):
    monkeypatch.setattr(columns, "GPU_STEP_SIZES", [StepSize(1, 4, 1, 1e5)])
    job.set_raw(noise((8, 8, 8)).repeat(16, 0).repeat(16, 1).repeat(16, 2))
    job.settings["blocks"]["shape"] = [128, 64, 64]
    engine = Engine.of(job.config)
    graph = engine.model().graph
    cutter = columns.ColumnCutter(engine.inference, graph, layers_of(graph), on_cpu=False)

    def calls(roi):
        cut = cutter.cut(roi, 1e9)
        (column,) = cut.rois
        return list(calls_of(cutter.schedule(column, cut.axis, cut.step_size, cut.usual)))

    random, shapes = np.random.default_rng(0), {}
    for _ in range(30):
        block = engine.inference.blocks.roi(random.integers(4))
        begin = random.integers(block.begin, block.end)
        for layer, shape, _ in calls(Roi(begin, random.integers(begin, block.end) + 1 - begin)):
            shapes.setdefault(layer, set()).add(shape)
    for layer, shape, _ in (whole := calls(block)):
        shapes[layer].add(shape)
    assert max(map(len, shapes.values())) == SHAPES_FOR_A_LAYER == 5
    assert sum(math.prod(shape) for _, shape, _ in whole) < 1.03 * sum(n for *_, n in whole)
