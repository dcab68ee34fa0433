"""Blank space costs little arithmetic, and changes no result."""

import numpy as np
import pytest
import torch
from funlib.geometry import Roi

from blockpredict.engine import slabs
from blockpredict.engine.sweep import call_shapes, columns, model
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
        each.append(layer.flops_per_voxel * np.prod(np.diff(box)))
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


def swept(cached, roi, axis, step_size, usual=None):
    cutter = cached.swept.cutter
    usual = usual and cutter.schedule(usual, axis, step_size)
    parts = list(cached.swept.sweep(cutter.schedule(roi, axis, step_size, usual), None, list))
    return [torch.cat(own, 1 + axis) for own in zip(*(values for _, values in parts), strict=True)]


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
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
        expected = swept(cached, Roi((0, 0, 0), shape), 0, StepSize(1, 99, 1))
    all_flops = sum(flops)

    for axis in range(3):
        begin = random.integers(0, shape // 2 + 1) * random.integers(2, size=3)
        roi, step_size = Roi(begin, shape - begin), StepSize(1, int(random.integers(3, 13)), 1, 0)
        usual = Roi((0, 0, 0), np.maximum(1, shape - 9)) if axis == seed % 3 else None
        flops.clear()
        found = swept(cached, roi, axis, step_size, usual)
        for own, whole in zip(found, expected, strict=True):
            torch.testing.assert_close(own, whole[:, *roi.to_slices()], rtol=1e-4, atol=2e-5)
        assert usual or sum(flops) < 0.95 * all_flops


def ball(shape, value):
    """Noise in a quarter of the volume."""
    radii = sum(((i - n / 2) / n) ** 2 for i, n in zip(np.indices(shape), shape, strict=True))
    return np.where(radii < 0.153, noise(shape), value).astype(np.uint8)


def with_and_without(job, monkeypatch, flops):
    """The output, the clip counts and the arithmetic: with the shortcut, and with none."""
    results, clipped, encode = [], [], slabs.encode
    monkeypatch.setattr(slabs, "encode", lambda *a: clipped.append(encode(*a)) or clipped[-1])
    for least in (0, np.inf):
        monkeypatch.setattr(model, "_LEAST_FLOPS_FOR_BLANK", least)
        flops.clear()
        clipped.clear()
        job.run(overwrite=True)
        results.append((job.stored(), sum(clipped), sum(flops)))
    return zip(*results, strict=True)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_three_blank_quarters_take_a_third_of_the_arithmetic_and_give_the_same_bytes(
    job, monkeypatch, flops, axis
):
    raw = noise(np.roll([256, 24, 24], axis))
    np.moveaxis(raw, axis, 0)[64:] = 77
    job.set_raw(raw)
    job.settings["output"] |= {"dtype": "uint8", "range": [-0.3, 0.3]}
    job.settings["model"]["args"] = {"padded": axis == 1}
    del job.settings["blocks"]
    stored, clipped, (fewer, all_flops) = with_and_without(job, monkeypatch, flops)
    np.testing.assert_array_equal(*stored)
    assert clipped[0] == clipped[1] > 0
    assert fewer < 0.35 * all_flops


@pytest.mark.parametrize("feature", ["flips", "resampled", "masked NaN"])
def test_blank_space_is_skipped_with_other_features(job, monkeypatch, flops, feature):
    job.set_raw(ball((12, 90, 90), 200))
    job.settings["blocks"]["shape"] = [12, 50, 90]
    if feature == "flips":
        job.settings["model"]["flips"] = ["x"]
    elif feature == "resampled":
        job.settings["model"]["voxel_size"] = [40, 5, 5]
    else:
        job.set_raw(np.where(np.arange(90) < 30, job.raw / 255, np.nan).astype(np.float32))
        inside = np.broadcast_to(np.arange(90) < 8, job.raw.shape).astype(np.uint8)
        job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside)
        job.settings["input"]["normalize"] = "none"
    stored, _, (fewer, all_flops) = with_and_without(job, monkeypatch, flops)
    np.testing.assert_allclose(*stored, rtol=0, atol=1e-5)
    assert fewer < all_flops
    assert job.cli("verify").code == 0
