"""Inputs and masks that change under a run, and masks too large to read while planning."""

import json

import numpy as np
import pytest
import zarr
from funlib.geometry import Roi

import blockpredict
from blockpredict.errors import IncompleteError, ResumeError
from blockpredict.jobs import masking
from blockpredict.volumes import mask as mask_module
from blockpredict.volumes.mask import EMPTY, Mask
from blockpredict.worker.pipeline import Pipeline
from tests.jobs import write_volume
from tests.volumes import files

PLACE = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}


@pytest.fixture
def no_time(monkeypatch):
    """Planning gets as far as the first block."""
    monkeypatch.setattr(masking, "PLANNING_SECONDS", 0)
    monkeypatch.setattr(mask_module, "_MAX_BLOCKS_AT_ONCE", 1)


def with_mask(job):
    """It leaves out the last block of each of the four rows."""
    values = np.zeros(job.raw.shape, np.uint8)
    values[:, :, :20] = 1
    job.settings["mask"] = write_volume(job.folder / "mask.zarr/s0", values, **PLACE)
    return zarr.open_array(job.settings["mask"])


def assert_masked_result(job, mask):
    np.testing.assert_allclose(job.stored(), job.expected() * (mask[:] != 0), rtol=0, atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1, 1), (0.5, 0.4, 0.3), (2, 3, 20)])
def test_a_digest_changes_exactly_where_the_mask_of_a_block_does(tmp_path, monkeypatch, size):
    rng, roi, block = np.random.default_rng(0), Roi((1, 2, 3), (7, 11, 30)), (3, 4, 8)
    values = rng.random(np.ceil(np.divide(roi.end, size)).astype(int)) < 0.3

    def on_grid(values):
        return Mask(files.wrapped(values, voxel_size=size), (1, 1, 1), (0, 0, 0), None)

    before = on_grid(values)
    digests = before.block_digests(roi, block)
    monkeypatch.setattr(mask_module, "_PIECE_BYTES", 500)
    assert np.array_equal(digests > EMPTY, before.occupied_blocks(roi, block))
    for _ in range(8):
        after = on_grid(values ^ (rng.random(values.shape) < 3 / values.size))
        differs = before.read(roi) != after.read(roi)
        for axis, side in enumerate(block):
            differs = np.logical_or.reduceat(differs, np.arange(0, roi.shape[axis], side), axis)
        assert np.array_equal(after.block_digests(roi, block) != digests, differs)


def test_digests_stay_those_that_runs_have_stored():
    mask = Mask(files.wrapped(np.eye(3)[None].repeat(2, 0)), (1, 1, 1), (0, 0, 0), None)
    assert mask.block_digests(mask.volume.roi, (2, 3, 3)).item() == 17501896308898701779


@pytest.mark.parametrize("read_by", ["planning", "workers"])
def test_a_resume_notices_one_edited_voxel_of_the_mask(job, request, read_by):
    if read_by == "workers":
        request.getfixturevalue("no_time")
    mask = with_mask(job)
    assert blockpredict.plan(job.config).masked == (4 if read_by == "planning" else 0)
    job.run()
    assert_masked_result(job, mask)
    for voxel in [(11, 29, 39), (7, 17, 3)]:  # in an empty block, and in a full one
        mask[voxel] = 1 - mask[voxel]
        with pytest.raises(ResumeError, match=r"mask has changed in 1 block.*z 6:12, y 16:30"):
            job.run()
        mask[voxel] = 1 - mask[voxel]
    job.run()


def test_a_mask_that_is_painted_in_a_skipped_block_during_the_run_is_found(job, monkeypatch):
    mask, run = with_mask(job), Pipeline.run

    def edit_first(*arguments, **options):
        mask[11, 29, 39] = 1
        run(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(IncompleteError, match="--redo mask"):
        patch.setattr(Pipeline, "run", edit_first)
        job.run()
    assert job.run(redo="mask").computed == 1
    assert_masked_result(job, mask)


def test_a_pyramid_spares_reading_but_never_hides_a_thin_thing(job, monkeypatch):
    monkeypatch.setattr(masking, "_LARGE_BYTES", 0)
    monkeypatch.setattr(masking, "_COARSE_BYTES", 5000)
    monkeypatch.setattr(masking, "_REPORT_SECONDS", 0)
    monkeypatch.setattr(mask_module, "_MAX_BLOCKS_AT_ONCE", 1)
    mask = with_mask(job)
    mask[11, 29, 39] = 1
    write_volume(job.folder / "mask.zarr/s1", mask[::2, ::2, ::2])
    reply = job.cli("plan", "--json")
    plan = json.loads(reply.out)
    assert plan["masked"] == 3 and "workers read it for 8 blocks" in " ".join(plan["notes"])
    assert "Reading the mask: 25.0%" in reply.err
    job.run()
    assert_masked_result(job, mask)


@pytest.mark.parametrize(
    ("first", "last", "exact"), [(9, 23, True), (10, 23, False), (9, 22, False)]
)
def test_an_input_that_ends_inside_the_context_is_not_exact(job, first, last, exact):
    (job.folder / "two.py").write_text(
        "import torch\n"
        "class Two(torch.nn.Conv3d):\n"
        "    def __init__(self):\n"
        "        super().__init__(1, 1, 3)\n"
        "        torch.nn.init.ones_(self.weight), torch.nn.init.ones_(self.bias)\n"
        "    def forward(self, a, b):\n"
        "        return super().forward(a + b)\n"
    )
    place = PLACE | {"offset": [80, 8, 12 + 4 * first]}
    second = write_volume(job.folder / "second.zarr", job.raw[:, :, first:last], **place)
    job.settings |= {
        "model": {"factory": f"{job.folder}/two.py:Two"},
        "input": [str(job.input), second],
        "roi": {"offset": [0, 0, 10], "shape": [12, 30, 12], "units": "voxels"},
    }
    plan = blockpredict.plan(job.config)
    assert plan.exact == exact == ("input.1 ends inside" not in " ".join(plan.why_inexact))
    job.run()
    assert zarr.open_array(job.output).attrs["blockpredict"]["exact"] == exact
