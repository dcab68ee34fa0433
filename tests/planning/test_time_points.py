"""`input.time: all`: one output, in which each time point is what its own job would store."""

import numpy as np
import pytest
import yaozarrs
import zarr

import blockpredict
from blockpredict.config import InputConfig
from blockpredict.volumes.opening import open_volume
from tests import nets
from tests.jobs import noise, write_volume
from tests.outputs.shades import unfinish
from tests.reference import whole_pass

PLACED = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}


@pytest.fixture
def series(job):
    job.raw = noise((3, 6, 16, 40)) // np.array([1, 2, 4], np.uint8)[:, None, None, None]
    write_volume(job.input, job.raw, (1, 6, 16, 16), axes=list("tzyx"), **PLACED)
    job.settings["input"] |= {"time": "all", "normalize": "zscore"}
    return job


def expected(job, times=(0, 1, 2)):
    def alone(raw):
        normalize = lambda x: (x - raw.mean()) / raw.std()  # noqa: E731
        return whole_pass(nets.unet(), raw, (4, 6, 6), (1, 2, 2), normalize=normalize)

    return np.stack([alone(job.raw[time]) for time in times])


@pytest.mark.parametrize("serial", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_point_has_its_own_statistics_and_pyramid_and_resumes(series, serial):
    series.settings["output"] |= {"layout": "ome", "levels": 2, "channel_names": ["a b", "c"]}
    assert blockpredict.plan(series.config).blocks == 9
    series.run(serial=serial)
    (series.output / "s0/1/0/0/0/1").unlink()
    reply = series.cli("verify", "--all", "--repair")
    assert "block 4 (t 1, z 0:6, y 0:16, x 16:32)" in reply.out and "1 damaged" in reply.out
    (output,) = result = series.run()
    assert (result.computed, output.axes) == (2, tuple("tczyx"))
    values = expected(series)
    np.testing.assert_allclose(output.array[:], values, rtol=0, atol=1e-5)
    coarse = values.reshape(3, 2, 6, 8, 2, 20, 2).mean((4, 6))
    np.testing.assert_allclose(series.stored(series.output / "s1"), coarse, rtol=0, atol=1e-5)
    yaozarrs.validate_zarr_store(str(series.output))
    channels = zarr.open_group(series.output, mode="r").attrs["omero"]["channels"]
    assert [channel["label"] for channel in channels] == ["a b", "c"]


def test_a_list_of_points_with_a_mask_lies_on_its_input(series):
    mask = np.ones(series.raw.shape[1:], np.uint8)
    mask[..., :18] = 0
    series.settings["mask"] = write_volume(series.folder / "mask.zarr", mask, **PLACED)
    series.settings["input"]["time"] = [2, 0]
    (output,) = series.run()
    np.testing.assert_allclose(output.array[:], expected(series, (2, 0)) * mask, rtol=0, atol=1e-5)
    assert (series.status()["masked"], series.cli("status").code) == (2, 0)
    info = open_volume(InputConfig(path=output.path, time=1), "input").info
    assert (info.voxel_size, info.offset, info.units) == ((40, 4, 4), (80, 8, 12), "nm")
    assert tuple(output.as_funlib().roi.offset) == (0, 80, 8, 12)


def test_an_edit_of_a_later_point_is_noticed(series):
    del series.settings["input"]["normalize"]
    series.run()
    unfinish(series, [8])
    series.raw[2, 0, 0, 0] = zarr.open_array(series.input)[2, 0, 0, 0] = 200
    with pytest.raises(blockpredict.ResumeError, match=r"changed under .*\(t 2, z 0"):
        series.run()
    assert series.run(redo="0:1,0:1,0:1").computed == 4
    last = whole_pass(nets.unet(), series.raw[2], (4, 6, 6), (1, 2, 2))
    np.testing.assert_allclose(series.stored()[2], last, rtol=0, atol=1e-5)
