"""Whatever the layers, the axis, the step and the columns, a sweep equals one whole-volume pass."""

import numpy as np
import pytest
import torch
from funlib.geometry import Roi

from blockpredict.config.loading import load_config
from blockpredict.engine.feeding import Feeder
from blockpredict.engine.kernels import convolutions
from blockpredict.engine.sweep import reading
from blockpredict.engine.sweep.model import SweptModel
from blockpredict.engine.sweep.schedule import StepSize
from blockpredict.engine.transfer import Transfer
from blockpredict.geometry.blocks import slices_of
from blockpredict.jobs.drafts import Drafts
from blockpredict.models.tracing import search
from blockpredict.models.tracing.capture import capture
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.task import sources_of
from tests.engine.sweep import random_nets
from tests.jobs import noise, write_volume

CPU = torch.device("cpu")


def whole_pass(net, volumes, plan):
    """Both outputs, from the net's own code on the padded volumes."""
    axes, shape = plan.model.axes, volumes[0].shape
    sizes = [axis.size_for(n + axis.skip) for axis, n in zip(axes, shape, strict=True)]
    pads = [(a.pad, size - n - a.pad) for a, size, n in zip(axes, sizes, shape, strict=True)]
    inputs = [torch.from_numpy(np.pad(volume, pads)) / 255 for volume in volumes]
    if plan.model.ndim == 2:
        results = [r.movedim(0, 1) for r in net(*(x[:, None] for x in inputs)).values()]
    else:
        results = [r[0] for r in net(*(x[None, None] for x in inputs)).values()]
    kept = Roi([axis.skip for axis in axes], shape).to_slices()
    return [result[:, *kept] for result in results]


SPECIAL = [
    *("max_blur_pool", "completed_by_nearest", "completed_by_padding", "padding_channels"),
    *("convnext", "frozen_linear", "reordering", "assigning", "with_other_axis_order"),
    "padded_blur_pool",
]


@pytest.mark.parametrize(("seed", "special"), list(enumerate([None] * 8 + SPECIAL)))
@torch.no_grad()
def test_a_sweep_of_any_box_along_any_axis_gives_the_whole_volume_pass(
    job, monkeypatch, seed, special
):
    random = np.random.default_rng(seed)
    args = {"seed": seed, "ndim": 2 + seed % 2, "padded": seed % 3 > 0, "special": special}
    shape = random.integers([1, 5, 5], [14, 50, 40])
    volumes = [noise(shape, seed), noise(shape, seed + 100)]
    job.settings["model"] = {"factory": f"{random_nets.__file__}:net", "args": args}
    job.settings["input"] = [
        {"path": write_volume(job.folder / f"{i}.zarr", volume, (3, 5, 7)), "pad": "zeros"}
        for i, volume in enumerate(volumes)
    ]
    job.settings["output"] = [{"path": f"{job.output}{key}", "select": key} for key in "ab"]
    monkeypatch.setattr(reading, "_LEAST_BYTES", 1)
    monkeypatch.setattr(search, "_SEARCH_BUDGET", 1000 if special else search._SEARCH_BUDGET)
    if seed < 4:  # these nets are too small for any but the direct algorithm
        monkeypatch.setattr(convolutions, "_LEAST_FLOPS", 0)
    config = load_config(job.config)
    sources = sources_of(config)
    plan = Drafts(sources).for_new_run()
    inference = inference_of(plan)
    assert inference.sweeps, plan.model
    graph = capture(sources.model, plan.model, [1, 1], ["a", "b"])
    model = SweptModel(inference, graph, Feeder(inference, sources.inputs, Transfer(CPU)), CPU)
    expected = whole_pass(random_nets.net(**args), volumes, plan)

    for axis in range(3):
        begin = random.integers(0, shape) * random.integers(2, size=3)
        end = np.where(random.integers(2, size=3), random.integers(begin + 1, shape + 1), shape)
        roi = Roi(begin, end - begin)
        step_size = StepSize(1, int(random.choice([1, 1, 2, 5])), int(random.choice([1, 100, 500])))
        pieces = list(model.sweep(model.cutter.schedule(roi, axis, step_size), None, lambda: None))

        for index, whole in enumerate(expected):
            swept = torch.cat([values[index] for _, values in pieces], 1 + axis)
            torch.testing.assert_close(swept, whole[:, *roi.to_slices()], rtol=1e-4, atol=2e-5)
        for part, values in pieces:
            assert torch.equal(values[-1], swept[:, *slices_of(part, roi)])
