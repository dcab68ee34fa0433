"""Blank space costs little arithmetic, and changes no result."""

import numpy as np
import pytest
import torch
from funlib.geometry import Roi

from blockpredict.engine.sweep import call_shapes, columns, model, occupancy
from blockpredict.engine.sweep.calls import Caller
from blockpredict.engine.sweep.schedule import StepSize
from tests.engine.sweep import random_nets
from tests.engines import Engine
from tests.jobs import noise, write_volume


@pytest.fixture(autouse=True)
def free_calls(monkeypatch):
    """So that even tiny nets skip all that they can."""
    monkeypatch.setattr(call_shapes, "_VOXELS_FOR_THE_WEIGHTS", 16)
    monkeypatch.setattr(columns, "CPU_STEP_SIZES", [StepSize(1, 4, 1, 0)])
    monkeypatch.setattr(model, "_LEAST_FLOPS_FOR_BLANK", 0)


@pytest.fixture
def flops(monkeypatch):
    """The arithmetic of each call."""
    each, run = [], Caller.run

    def counted(self, layer, box, inputs):
        each.append(layer.first.flops_per_voxel * np.prod(np.diff(box)))
        return run(self, layer, box, inputs)

    monkeypatch.setattr(Caller, "run", counted)
    return each


def specks(random, shape, values):
    """One value with a few odd voxels, and another value in its last rows along some axis."""
    volume = np.full(shape, values[0], np.uint8)
    np.moveaxis(volume, random.integers(1, 3), 0)[-20:] = values[1]
    for _ in range(3):
        volume[*random.integers(0, shape)] = random.integers(256)
    return volume


def swept(engine, cached, roi, axis, step_size, usual=None):
    cutter = cached.swept.cutter
    usual = usual and cutter.schedule(usual, axis, step_size)
    parts = list(cached.swept.sweep(cutter.schedule(roi, axis, step_size, usual), None, list))
    return [torch.cat(own, 1 + axis) for own in zip(*(values for _, values in parts), strict=True)]


@pytest.mark.parametrize("seed", range(14))
@torch.no_grad()
def test_any_net_gives_the_same_without_its_blank_space_and_in_few_shapes(job, flops, seed):
    random = np.random.default_rng(seed)
    args = {"seed": seed, "ndim": 2 + seed % 2, "padded": seed % 3 > 0}
    shape = random.integers([1, 70, 70], [30 if seed % 2 else 6, 100, 100])
    pad = ["zeros", "zeros", "reflect"][random.integers(3)]
    volumes = [specks(random, shape, random.choice([0, 0, 90, 255], 2)) for _ in range(2)]
    job.settings["model"] = {"factory": f"{random_nets.__file__}:net", "args": args}
    job.settings["input"] = [
        {"path": write_volume(job.folder / f"{i}.zarr", volume, (32, 64, 64)), "pad": pad}
        for i, volume in enumerate(volumes)
    ]
    job.settings["output"] = [{"path": f"{job.output}{key}", "select": key} for key in "ab"]
    engine = Engine.of(job.config)
    engine.predictor(model=(cached := engine.model()))
    with cached.swept.computing_all():
        expected = swept(engine, cached, Roi((0, 0, 0), shape), 0, StepSize(1, 99, 1))
    all_flops = sum(flops)

    for axis in range(3):
        begin = random.integers(0, shape // 2 + 1) * random.integers(2, size=3)
        roi, step_size = Roi(begin, shape - begin), StepSize(1, int(random.integers(3, 13)), 1, 0)
        usual = Roi((0, 0, 0), np.maximum(1, shape - 9)) if axis == seed % 3 else None
        flops.clear()
        found = swept(engine, cached, roi, axis, step_size, usual)
        for own, whole in zip(found, expected, strict=True):
            torch.testing.assert_close(own, whole[:, *roi.to_slices()], rtol=1e-4, atol=2e-5)
        print(sum(flops) / all_flops * np.prod(shape) / roi.size)
