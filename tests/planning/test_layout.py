"""Chunks of about 5 MB, and blocks of whole chunks."""

import math

import pytest
import torch
import zarr
from torch import nn

import blockpredict
from blockpredict.config.loading import load_config
from blockpredict.tasks.predict import workload
from blockpredict.tasks.predict.block_time import USUAL_BLOCK_FLOPS, block_timeout_seconds
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.summary import summarize_model
from tests.jobs import draft_of
from tests.models.loaders.nnunet_folders import Folder


def plan_for(job, shape, outputs, block=None, workers=1):
    zarr.create_array(job.input, shape=shape, chunks=(32,) * 3, dtype="u1", overwrite=True)
    job.settings["model"]["args"] = {"outputs": 10}
    job.settings["output"] = [{"path": f"o.zarr/{n}", **output} for n, output in enumerate(outputs)]
    job.settings["blocks"]["shape"] = block
    job.settings["workers"] = {"launcher": "slurm", "count": workers}
    return blockpredict.plan(job.config)


def megabytes(output):
    return math.prod(output.chunks) * output.bytes / math.prod(output.shape) / 1e6


AFFINITIES = {"channels": [0, 1, 2], "dtype": "uint8"}


@pytest.mark.parametrize(
    ("shape", "outputs", "block", "workers"),
    [
        ((125, 1250, 1250), [AFFINITIES], None, 1),
        ((7000, 30000, 20000), [{}], None, 200),
        ((1, 50000, 50000), [{"argmax": True}], None, 4),
        ((2000, 2000, 2000), [AFFINITIES, {}], None, 8),
        ((2000, 2000, 2000), [AFFINITIES, {"dtype": "float16"}], [211, 307, 401], 1),
        ((2000, 2000, 2000), [{"shard": True}], [130, 130, 130], 1),
    ],
)
def test_chunks_have_about_5_mb_and_divide_the_block(job, shape, outputs, block, workers):
    plan = plan_for(job, shape, outputs, block, workers)
    for output in plan.outputs:
        assert 2.5 <= megabytes(output) <= 8
        assert not any(b % c for b, c in zip(plan.block_shape, output.chunks[-3:], strict=True))
        assert output.chunks[:-3] == output.shape[:-3]
    if block:
        assert all(b <= n <= 1.1 * b for b, n in zip(block, plan.block_shape, strict=True))


def test_a_block_under_8_mb_is_one_chunk(job):
    plan = plan_for(job, (500, 500, 500), [AFFINITIES], [37, 251, 269])
    assert plan.block_shape == plan.output.chunks[1:] == (37, 251, 269)
    assert plan.notes == ()


def test_a_block_is_rounded_up_to_given_chunks_and_plan_says_so(job):
    outputs = [{"chunks": [4, 16, 16]}, {"chunks": [6, 32, 8]}]
    plan = plan_for(job, (500, 500, 500), outputs, [10, 70, 64])
    assert plan.block_shape == (12, 96, 64)
    assert "rounded up to [12, 96, 64]" in plan.notes[0]


def test_the_search_for_a_block_of_a_very_long_line_tiles_only_short_parts(job, monkeypatch):
    tile = workload.cheapest_tiling

    def short_only(tilers, cost, roi, most):
        assert max(roi.shape) < 10**4
        return tile(tilers, cost, roi, most)

    monkeypatch.setattr(workload, "cheapest_tiling", short_only)
    job.settings["model"]["sweep"] = False
    assert plan_for(job, (1, 1, 10**12), [{}]).block_shape[2] > 10**4


class Heavy(nn.Sequential):
    """256 channels at a quarter of the resolution, with a context of 104 voxels."""

    def __init__(self):
        torch.manual_seed(0)
        wide = nn.Conv3d(256, 256, 3, padding=1)
        super().__init__(nn.Conv3d(1, 256, 4, 4), *[wide] * 26, nn.ConvTranspose3d(256, 1, 4, 4))


def classes():
    torch.manual_seed(0)
    return nn.Conv3d(1, 105, 3, padding=1)


def draft_for(job, shape, chunks=(128,) * 3, **settings):
    zarr.create_array(job.input, shape=shape, chunks=chunks, dtype="u1", overwrite=True)
    job.settings |= {"blocks": {}} | settings
    config = load_config(job.config)
    return draft_of(config)


def test_a_heavy_net_gets_large_blocks_and_the_time_for_them(job):
    plan = draft_for(job, (4000,) * 3, model={"factory": f"{__name__}:Heavy"})
    assert math.prod(n / (n + 208) for n in plan.block_shape) > 0.2
    flops = plan.model.cost.flops([n + 208 for n in plan.block_shape])
    assert block_timeout_seconds(plan) > flops / 2e10 > 1800

    def timeout_with(*overrides):
        config = load_config(job.config, overrides)
        return block_timeout_seconds(plan.model_copy(update={"config": config}))

    assert timeout_with("blocks.timeout=30m") == 1800
    assert timeout_with("workers.device=cuda") < timeout_with() / 5

    short = draft_for(job, (4000,) * 3, workers={"launcher": "slurm", "gpus": 0, "time": "2h"})
    assert 64**3 < math.prod(short.block_shape) < math.prod(plan.block_shape) / 3


def test_a_light_block_has_half_an_hour(job):
    assert block_timeout_seconds(draft_for(job, (200,) * 3)) == 1800


def blended_plan(job, side, factory="classes", workers=None, blocks=None, **output):
    model = {"factory": f"{__name__}:{factory}", "input_shape": [96, 96, 96], "overlap": 0.5}
    output = {"path": "out.zarr/classes", "argmax": True, **output}
    workers = {"launcher": "slurm", "gpus": 0, "count": 4} | (workers or {})
    return draft_for(
        job, (side,) * 3, model=model, output=output, workers=workers, blocks=blocks or {}
    )


def windows_against_one_pass(plan):
    inference, ratio = inference_of(plan), 1
    assert inference.carries_sums
    for tiler, length, side in zip(inference.tilers(), plan.shape, plan.block_shape, strict=True):
        ends = [(first, min(first + side, length)) for first in range(0, length, side)]
        size = tiler.axis.min_size
        ratio *= sum(len(tiler.spans(*each, size)) for each in ends)
        ratio /= len(tiler.spans(0, length, size))
    return ratio


@pytest.mark.parametrize(
    ("gpus", "output"), [(0, {}), (1, {"argmax": False}), (1, {"chunks": [64, 64, 64]})]
)
def test_default_blocks_repeat_few_windows_and_plan_counts_those(job, gpus, output):
    plan = blended_plan(job, 6000, "Heavy", {"gpus": gpus}, **{"argmax": False} | output)
    assert len(plan.grid()) > 100 and plan.slab_rows
    assert 1 < windows_against_one_pass(plan) <= 1.25
    assert summarize_model(plan).fields["useful_arithmetic"] > 0.125 / 1.27
    flops = plan.model.cost.flops([96] * 3) * math.prod(n / 48 + 1 for n in plan.block_shape)
    usual_blocks = max(1, flops / USUAL_BLOCK_FLOPS["gpu" if gpus else "cpu"])
    assert block_timeout_seconds(plan) == pytest.approx(1800 * usual_blocks)


def test_default_blocks_of_an_nnunet_repeat_few_windows(job):
    folder = Folder(job.folder / "net", (128,) * 3, (1, 1, 1), schemes=("CTNormalization",))
    workers = {"launcher": "slurm", "gpus": 1}
    plan = draft_for(job, (8000,) * 3, model={"file": str(folder.path)}, workers=workers)
    assert len(plan.grid()) > 100 and windows_against_one_pass(plan) <= 1.25


@pytest.mark.parametrize(("memory", "most"), [(None, 4e9), ("6GB", 2.2e9)])
def test_default_blocks_count_the_sums_of_a_blended_model(job, memory, most):
    plan = blended_plan(job, 1500, workers={"memory": memory})
    assert most / 3 < inference_of(plan).sum_bytes <= most


def test_a_given_block_that_is_too_wide_to_carry_its_sums_is_cut_across(job):
    plan = blended_plan(job, 9000, workers={"memory": "4GB"}, blocks={"shape": [96, 9000, 400]})
    assert plan.slab_axis == 1 and inference_of(plan).sum_bytes < 1e10
    assert any("workers.memory" in text for text in blockpredict.plan(job.config).warnings)


@pytest.mark.parametrize(("chunks", "warns"), [((1, 4096, 4096), True), ((128,) * 3, False)])
def test_chunks_that_many_blocks_share_are_named(job, chunks, warns):
    zarr.create_array(job.input, shape=(512, 4096, 4096), chunks=chunks, dtype="u1", overwrite=True)
    job.settings["blocks"]["shape"] = [128, 256, 512]  # 128 sections are too many to cache
    warnings = " ".join(blockpredict.plan(job.config).warnings)
    assert (f"stored in chunks of {list(chunks)}" in warnings) == warns
    assert ("about 128 times" in warnings) == warns


def test_a_default_block_of_very_heavy_windows_is_hours_of_work_and_not_days(job, monkeypatch):
    monkeypatch.setitem(USUAL_BLOCK_FLOPS, "cpu", 2e12)
    plan = blended_plan(job, 6000, "Heavy", argmax=False)
    assert 100 < block_timeout_seconds(plan) / 1800 <= 200
