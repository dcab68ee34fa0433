"""What a step takes from the top of a chain, and from the step whose output it reads."""

import numpy as np
import pytest
import tifffile

import blockpredict
from blockpredict.errors import ConfigError
from blockpredict.jobs.chain import config_of
from blockpredict.jobs.expanding import load_jobs
from tests.jobs import noise
from tests.many_jobs.test_chain_mask import box, set_chain
from tests.models.loaders.exports import save_bioimageio
from tests.models.loaders.nets import noise as example
from tests.models.loaders.nets import trained

MODEL = {"file": "net.pt2"}
RAW_KEYS = {"normalize": "zscore", "channels": [1], "voxel_size": [3, 2, 2], "pad": "reflect"}


def configs(steps, **top):
    jobs = load_jobs({"model": MODEL, "steps": steps, **top}).selected
    return {job.values["step"]: job.config for job in jobs}


def given(section):
    return section.model_fields_set - {"path"}


@pytest.mark.parametrize("spelling", ["out.zarr/a", "./out.zarr/a/", "out.zarr/a/s1"])
def test_the_input_keys_at_the_top_describe_only_raw_data(spelling):
    steps = {
        "b": {
            "input": [{"path": spelling, "pad": "edge"}, "other.tif", {}],
            "output": "out.zarr/b",
        },
        "a": {"output": "out.zarr/a"},
        "c": {"segment": {"method": "components"}, "input": spelling, "output": "out.zarr/c"},
    }
    found = configs(steps, input={"path": "raw.tif", **RAW_KEYS})
    assert [given(each) for each in found["b"].input] == [{"pad"}, set(RAW_KEYS), set(RAW_KEYS)]
    assert (given(found["a"].input[0]), given(found["c"].input[0])) == (set(RAW_KEYS), set())


def test_an_output_is_known_whatever_value_names_it():
    steps = {
        "a": {"input": "raw.tif", "output": "a.zarr"},
        "b": {"input": "{source}", "output": "{source}.out.zarr"},
    }
    top = {"for_each": {"source": ["raw.tif", "a.zarr"]}, "input": {"normalize": "zscore"}}
    jobs = load_jobs({"model": MODEL, "steps": steps, **top}).selected
    found = {job.values.get("source"): job.config.input[0].normalize for job in jobs}
    assert found == {None: "zscore", "raw.tif": "zscore", "a.zarr": None}


def test_the_keys_of_the_mask_at_the_top_do_not_describe_an_output():
    steps = {
        "a": {"output": "out.zarr/a"},
        "b": {"mask": "out.zarr/a", "output": "out.zarr/b"},
        "c": {"mask": "other.tif", "output": "out.zarr/c"},
    }
    found = configs(steps, input="raw.tif", mask={"path": "m.tif", "voxel_size": [8, 8, 8]})
    assert [given(found[name].mask) for name in "abc"] == [{"voxel_size"}, set(), {"voxel_size"}]


def test_normalize_at_the_top_does_not_move_a_later_threshold(job):
    job.settings["input"]["normalize"] = "zscore"
    job.settings["steps"] = {
        "values": {"model": box() | {"activation": "sigmoid"}, "output": "out.zarr/values"},
        "cells": {
            "segment": {"method": "components", "threshold": 0.6},
            "input": "out.zarr/values",
            "output": "out.zarr/cells",
        },
    }
    del job.settings["model"], job.settings["output"]
    values, cells = (result[0].array[:] for result in job.run())
    np.testing.assert_array_equal(cells > 0, values[0] > 0.6)


def time_chain(time, second, **more):
    first = {"input": {"path": "raw.tif", "time": time}, "output": "out.zarr/a"}
    return {"a": first, "b": {"input": second, "output": "out.zarr/b", **more}}


@pytest.mark.parametrize(
    ("time", "second", "expected"),
    [
        ("all", "out.zarr/a", ["all"]),
        (1, "out.zarr/a", [None]),
        ("all", {"path": "out.zarr/a", "time": 1}, [1]),
        ([0, 2], ["still.tif", "out.zarr/a"], [None, "all"]),
        ([0, 2], [{"path": "raw.tif", "time": [0, 2]}, "out.zarr/a"], [(0, 2), "all"]),
    ],
)
def test_a_step_takes_every_time_point_of_an_earlier_one(time, second, expected):
    assert [each.time for each in configs(time_chain(time, second))["b"].input] == expected


@pytest.mark.parametrize("other", [1, [1, 2], "all"])
def test_time_points_that_may_not_belong_together_are_refused(other):
    with pytest.raises(ConfigError, match=r"step=b reads the time-lapse.*Set input\.1\.time"):
        configs(time_chain([0, 2], [{"path": "raw.tif", "time": other}, "out.zarr/a"]))


def test_a_time_lapse_is_no_mask():
    with pytest.raises(ConfigError, match=r"Set mask\.time"):
        configs(time_chain("all", "still.tif", mask="out.zarr/a"))


@pytest.fixture
def time_lapse(job):
    job.raw = noise((3, 4, 16, 16))
    tifffile.imwrite(job.folder / "raw.tif", job.raw, imagej=True, metadata={"axes": "TZYX"})
    steps = time_chain("all", "out.zarr/a")
    job.settings = {"model": box(side=1), "workers": job.settings["workers"], "steps": steps}
    return job


def test_every_time_point_reaches_the_end_of_a_chain(time_lapse):
    cells = {"segment": {"method": "components"}, "input": "out.zarr/b", "output": "out.zarr/c"}
    time_lapse.settings["steps"]["c"] = cells
    assert len(blockpredict.plan(time_lapse.config)) == 3
    np.testing.assert_array_equal(time_lapse.run()[2][0].array[:] > 0, time_lapse.raw > 127)


@pytest.mark.parametrize(
    "fault", [{"output": "precomputed://b"}, {"input": {"path": "out.zarr/a", "time": 3}}]
)
def test_a_step_that_cannot_take_the_time_points_is_refused_before_any_runs(time_lapse, fault):
    time_lapse.settings["steps"]["b"] |= fault
    for command in (["plan"], ["run", "--serial"]):
        reply = time_lapse.cli(*command)
        assert (reply.code, "step=b would be refused" in " ".join(reply.text.split())) == (2, True)
    assert not (time_lapse.folder / "out.zarr").exists()
    assert time_lapse.cli("run", "--serial", "--only", "step=a").code == 0


def test_a_package_that_measures_its_input_gets_all_of_it(job):
    scaled = [{"id": "zero_mean_unit_variance"}]
    package = job.folder / "package.zip"
    save_bioimageio(trained(channels=1), example(1, 1, 16, 20), package, preprocessing=scaled)
    set_chain(job, {"late": {"model": {"file": str(package)}}})
    job.settings["roi"] = {"offset": [2, 20, 12], "shape": [3, 8, 8], "units": "voxels"}
    jobs = load_jobs(job.config)
    early = config_of(jobs, jobs.selected[0])
    assert (early.mask, early.roi.shape) == (None, (8 * 40, 60 * 4, 64 * 4))
