"""Without `output.range`, a run that clips over 1% of its values is no success."""

import numpy as np
import pytest
import torch
import zarr

import blockpredict
from blockpredict.errors import IncompleteError, ResumeError
from tests.jobs import write_volume

SHAPE = (4, 16, 80)  # 20 blocks of 256 voxels; 1% is 51 values


@pytest.fixture
def job(job):
    job.settings["model"] = {"factory": "torch.nn:Identity", "input_shape": [4, 4, 4]}
    job.settings["output"]["dtype"] = "uint8"
    job.settings["blocks"]["shape"] = [4, 16, 4]
    return job


def with_high_values(job, *place):
    raw = np.full(SHAPE, 0.25, np.float32)
    raw[place] = 2
    job.set_raw(raw)


def assert_stops(job, **options):
    with pytest.raises(IncompleteError, match=r"set output\.range to \[0, (1|255)\]"):
        job.run(**options)
    assert not zarr.open_array(job.output, mode="r").attrs["blockpredict"]["complete"]
    assert not job.status()["complete"]
    assert not blockpredict.plan(job.config).complete


@pytest.mark.parametrize("serial", [True, False])
def test_it_stops_and_resumes_only_with_the_range_that_it_had(job, serial):
    with_high_values(job, slice(2))
    assert_stops(job, serial=serial)
    done = job.status()["done"]
    assert done < 20 or not serial
    assert_stops(job)
    assert job.status()["done"] == done
    job.settings["output"]["range"] = [0, 2]
    with pytest.raises(ResumeError, match=r"output\.range was"):
        job.run()
    job.settings["output"]["range"] = [0, 1]
    assert job.run().computed == 20 - done
    np.testing.assert_array_equal(job.stored()[0], np.where(job.raw > 1, 255, 64))


def test_a_clipped_first_block_does_not_stop_a_run_that_is_fine_overall(job):
    with_high_values(job, slice(3), slice(None), 0)
    assert job.run()[0].clipped == 48
    assert job.run(redo=":,:,0:4")[0].clipped == 48  # and a block counts once


def test_the_counts_of_earlier_sessions_are_kept(job):
    with_high_values(job, slice(2), slice(None), 0)
    job.run()
    job.raw[:2, :, -1] = 2
    zarr.open_array(job.input)[:] = job.raw
    assert_stops(job, redo=":,:,79:80")
    assert_stops(job)
    zarr.open_array(job.input)[..., -1] = 0.25
    job.run(redo=":,:,79:80")


def test_no_tiff_is_made_when_the_last_block_decides(job):
    with_high_values(job, ..., -1)
    job.settings["output"]["path"] = str(job.folder / "out.tif")
    for _ in range(2):
        reply = job.cli("run", "--serial")
        assert (reply.code, "Complete" in reply.out) == (1, False)
        assert not (job.folder / "out.tif").exists()


def test_the_share_is_of_the_values_inside_the_mask(job):
    with_high_values(job, 0, 0, slice(8))
    inside = np.zeros(SHAPE, np.uint8)
    inside[0, :4] = 1
    attributes = dict(zarr.open_array(job.input).attrs)
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside, **attributes)
    assert_stops(job)


@pytest.mark.parametrize(("rows", "stops"), [(1, False), (2, True)])
def test_the_share_is_of_all_time_points(job, rows, stops):
    raw = np.zeros((2, *SHAPE), np.float32)
    raw[1, 0, :rows] = 2
    job.set_raw(raw)
    job.settings["input"] |= {"axes": "tzyx", "time": "all"}
    assert job.cli("run", "--serial").code == stops


def test_raw_values_that_the_output_type_cannot_hold(job):
    job.set_raw(np.full(SHAPE, 300, np.uint16))
    job.settings["output"]["denormalize"] = True
    assert_stops(job)
    job.settings["output"]["range"] = [0, 255]
    job.run()
    assert (job.stored() == 255).all()


@pytest.mark.parametrize(("dtype", "fix"), [("uint8", "range"), ("float16", "float32")])
def test_predict_stops_too(tmp_path, dtype, fix):
    values = np.full((4, 4, 4), 1e5, np.float32)
    with pytest.raises(IncompleteError, match=fix):
        blockpredict.predict(
            torch.nn.Identity(), values, tmp_path / "out.zarr", dtype=dtype, input_shape=[4, 4, 4]
        )
