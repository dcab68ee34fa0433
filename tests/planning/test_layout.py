"""Chunks of about 5 MB, and blocks of whole chunks."""

import math

import pytest
import zarr

import blockpredict
from blockpredict.planning import layout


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
    tile = layout.cheapest_tiling

    def short_only(tilers, cost, roi, most):
        assert max(roi.shape) < 10**4
        return tile(tilers, cost, roi, most)

    monkeypatch.setattr(layout, "cheapest_tiling", short_only)
    assert plan_for(job, (1, 1, 10**12), [{}]).block_shape[2] > 10**4
