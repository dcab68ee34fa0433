"""Blocks and slabs for a sweep, and the arithmetic that is planned for them."""

import math

import numpy as np
import pytest
import torch
import zarr
from torch.utils.flop_counter import FlopCounterMode

import blockpredict
from blockpredict.config.loading import load_config
from blockpredict.engine import memory
from blockpredict.geometry.tiling import useful_share
from blockpredict.tasks.predict import block_time
from blockpredict.tasks.predict.block_time import block_timeout_seconds, planned_passes
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.task import sources_of
from tests import nets
from tests.engine.sweep import random_nets
from tests.engines import Engine
from tests.jobs import draft_of, noise
from tests.models import zoo
from tests.planning.test_layout import draft_for

HUGE = (4000, 20000, 20000)
CLUSTER = {"launcher": "slurm", "count": 60}


def wide_context():
    """Few weights, with the context of a production net: [20, 128, 128]."""
    torch.manual_seed(0)
    reach = torch.nn.Conv3d(12, 12, 3, dilation=(5, 32, 32))
    return torch.nn.Sequential(torch.nn.Conv3d(1, 12, 1), *[reach] * 4, torch.nn.Conv3d(12, 3, 1))


def huge_plan(job, sweep=True, **settings):
    model = {"factory": f"{__name__}:wide_context", "precision": "bfloat16", "sweep": sweep}
    return draft_for(job, HUGE, model=model, workers=CLUSTER, **settings)


def useful(plan):
    region, passes = planned_passes(plan, 17e9, inference_of(plan).sweeps)
    return useful_share(inference_of(plan).tilers(), plan.model.cost, region, passes)


def assert_slabs_are_whole_chunks_of_5_mb(plan):
    for output in plan.outputs:
        assert 2.5e6 <= math.prod(output.chunks) * output.voxel_bytes <= 8e6
        assert not any(n % side for n, side in zip(plan.slab_shape, output.chunks, strict=True))


def test_a_sweep_gets_larger_blocks_than_tiles_in_no_more_memory(job):
    swept, tiled = huge_plan(job), huge_plan(job, sweep=False)
    assert tiled.slab_rows is None
    assert math.prod(swept.block_shape) > 5 * math.prod(tiled.block_shape)
    assert 1 - useful(swept) < 0.6 * (1 - useful(tiled))
    assert swept.block_bytes <= 1e9
    assert len(swept.grid()) >= 5 * CLUSTER["count"]
    assert len(planned_passes(swept, 17e9, sweeps=True)[1].tiles) == 1
    assert_slabs_are_whole_chunks_of_5_mb(swept)


def test_a_mask_keeps_blocks_small_enough_to_skip(job):
    path = str(job.folder / "mask.zarr")
    attributes = {"resolution": [100] * 3}
    zarr.create_array(path, shape=(40, 200, 200), dtype="u1", fill_value=1, attributes=attributes)
    assert len(huge_plan(job).grid()) < 3000
    assert len(huge_plan(job, mask={"path": path}).grid()) > 3800


@pytest.mark.parametrize("sweep", [True, False])
def test_the_slabs_of_a_given_block_do_not_grow_with_its_length(job, sweep):
    short, long = (huge_plan(job, sweep, blocks={"shape": [200, 800, n]}) for n in (2000, 20000))
    for plan in (short, long):
        assert_slabs_are_whole_chunks_of_5_mb(plan)
    assert long.block_bytes < 1.3 * short.block_bytes < 3e9


def test_slabs_hold_whole_chunks_of_every_output_and_follow_sections(job):
    outputs = [{"path": "o.zarr/a", "chunks": [12, 64, 64]}, {"path": "o.zarr/b", "dtype": "uint8"}]
    block = {"shape": [600, 640, 3200]}
    plan = huge_plan(job, chunks=(1, 8192, 8192), output=outputs, blocks=block)
    assert plan.slab_axis == 0
    assert plan.slab_rows < 300
    assert not any(plan.slab_rows % output.chunks[0] for output in plan.outputs)


def test_the_timeout_leaves_time_to_fall_back_to_tiles(job):
    plan = huge_plan(job, blocks={"shape": [2000, 2000, 20000]})
    model = plan.config.model.model_copy(update={"sweep": False})
    on_tiles = plan.model_copy(update={"config": plan.config.model_copy(update={"model": model})})
    assert block_timeout_seconds(on_tiles) > 4 * 1800
    assert 0.5 <= block_timeout_seconds(plan) / block_timeout_seconds(on_tiles) < 1


@pytest.mark.parametrize("sweep", [True, False])
def test_planned_useful_arithmetic_is_what_is_counted(job, monkeypatch, sweep):
    monkeypatch.setattr("blockpredict.tasks.predict.workload._SLAB_BYTES", 1)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # the counter misses its calls
    model = job.settings["model"] | {"sweep": sweep, "precision": "float32"}  # and Winograd's
    output = {"path": "o.zarr/a", "chunks": [8, 16, 16]}
    blocks = {"shape": [96, 16, 16]}
    plan = draft_for(job, (288, 48, 48), model=model, output=output, blocks=blocks)
    zarr.open_array(job.input)[:] = noise((288, 48, 48))  # blank space would cost nothing
    slabs = plan.slabs(plan.grid().roi(13))
    assert len(slabs) >= 3

    predictor = Engine(inference_of(plan), sources_of(plan.config), None).predictor()

    def counted_flops():
        with FlopCounterMode(display=False) as counter:
            predictor.compute(predictor.read(*slabs), store=lambda slab: None)
        return counter.get_total_flops()

    counted_flops()  # the first block is checked, which costs more
    with FlopCounterMode(display=False) as counter:
        size = nets.unet().to("meta")(torch.empty(1, 1, *[10**4] * 3, device="meta")).shape[2:]
    needed = counter.get_total_flops() / math.prod(size) * np.prod(blocks["shape"])
    planned = blockpredict.plan(job.config).useful_arithmetic
    assert planned == pytest.approx(needed / counted_flops(), rel=0.02)


def deep_and_padded():
    """A padded 2D U-Net of four levels, whose context is most of a block, and a `Linear`."""
    torch.manual_seed(0)
    body, head = zoo.same(), torch.nn.Linear(3, 9)
    for inputs in (3, 3, 1):
        body = zoo.level(body, zoo.same, inputs)
    return zoo.chain(body, random_nets.Apply(lambda x, f: f(x.movedim(1, -1)).movedim(-1, 1), head))


@pytest.mark.parametrize(("room", "columns"), [(10**6, False), (1500, True)])
def test_a_padded_nets_planned_arithmetic_is_that_of_its_run(job, monkeypatch, room, columns):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for module in (memory, block_time):
        monkeypatch.setattr(module, "most_tile_voxels", lambda *_: room)
    job.set_raw(noise((1, 192, 192)))
    job.settings |= {"model": {"factory": f"{__name__}:deep_and_padded"}}
    job.settings["blocks"]["shape"] = [1, 64, 64]
    engine = Engine.of(job.config)
    predictor, middle = engine.predictor(), engine.inference.blocks.roi(4)
    for _ in range(2):  # the first block is checked, which costs more
        with FlopCounterMode(display=False) as in_run:
            predictor.compute(predictor.read(middle), store=lambda slab: None)
    with FlopCounterMode(display=False) as with_no_context:
        deep_and_padded()(torch.rand(1, 1, 64, 64))
    counted = with_no_context.get_total_flops() / in_run.get_total_flops()
    assert blockpredict.plan(job.config).useful_arithmetic == pytest.approx(counted, rel=0.02)
    plan = draft_of(load_config(job.config))
    assert (len(planned_passes(plan, 0, sweeps=True)[1].tiles) > 1) == columns
    assert planned_passes(plan, 0, True)[1].flops < 0.7 * planned_passes(plan, 0, False)[1].flops
