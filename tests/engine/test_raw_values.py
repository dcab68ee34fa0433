"""Clipping and normalising each channel, and `output.denormalize`, through a whole job."""

import numpy as np
import pytest

from blockpredict.errors import ConfigError, ResumeError, VolumeError
from tests.jobs import noise

MEAN, STD = np.reshape([100, 30], (2, 1, 1, 1)), np.reshape([40, 5], (2, 1, 1, 1))
EACH = {"mean": [100, 30], "std": [40, 5]}


@pytest.fixture
def job(job):
    job.set_raw(noise((2, 4, 10, 12)))
    job.settings |= {"model": {"factory": "torch.nn:Identity"}, "blocks": {"shape": [4, 5, 12]}}
    return job


def test_clipping_comes_before_each_channels_mean_and_std(job):
    job.settings["input"]["normalize"] = EACH | {"clip": [20, 200.5]}
    job.run()
    np.testing.assert_allclose(job.stored(), (job.raw.clip(20, 200.5) - MEAN) / STD, atol=1e-5)
    job.settings["input"]["normalize"]["clip"] = [20, 201]
    with pytest.raises(ResumeError, match=r"normalize\.clip was"):
        job.run()


def test_clip_alone_keeps_the_default_map(job):
    job.settings["input"]["normalize"] = {"clip": [20, 200]}
    job.run()
    np.testing.assert_allclose(job.stored(), job.raw.clip(20, 200) / 255, atol=1e-6)


def test_percentiles_are_of_clipped_values(job):
    job.settings["input"]["normalize"] = {"clip": [20, 200], "percentiles": [0, 100]}
    job.run()
    np.testing.assert_allclose(job.stored(), (job.raw.clip(20, 200) - 20) / 180, atol=1e-6)


def test_denormalize_gives_raw_values_back(job):
    job.settings["input"]["normalize"] = EACH
    settings = {"denormalize": True, "channels": [1, 0], "dtype": "uint16"}
    job.settings["output"] = [job.settings["output"] | settings, "out.zarr/plain"]
    job.run()
    assert np.array_equal(job.stored(), job.raw[::-1])
    plain = job.stored(job.folder / "out.zarr/plain")
    np.testing.assert_allclose(plain, (job.raw - MEAN) / STD, atol=1e-5)
    assert job.cli("verify").code == 0


def test_denormalize_uses_each_time_points_statistics(job):
    job.set_raw(job.raw // np.uint8([1, 4]).reshape(2, 1, 1, 1))
    job.settings["input"] |= {"normalize": "zscore", "axes": "tzyx", "time": "all"}
    job.settings["output"]["denormalize"] = True
    job.run()
    np.testing.assert_allclose(job.stored()[:, 0], job.raw, atol=1e-3)


@pytest.mark.parametrize(
    ("section", "settings", "message"),
    [
        ("input", {"normalize": {"mean": [1, 2, 3], "std": 1}}, "3 numbers.* 2 channel"),
        ("input", {"normalize": {"clip": [5, 1]}}, "rising"),
        ("input", {"normalize": {"mean": 1, "std": [1, 0]}}, "greater than 0"),
        ("input", {"args": {"a": 1}}, "only a `factory`"),
        ("output", {"denormalize": True, "argmax": True}, "keep one"),
    ],
)
def test_refusals(job, section, settings, message):
    job.settings[section] |= settings
    with pytest.raises((ConfigError, VolumeError), match=message):
        job.run()


def test_a_factory_gets_its_args_and_a_resume_compares_them(job):
    args = {"shape": [4, 10, 12], "fill_value": 2.5}
    job.settings["input"] = {"factory": "numpy:full", "args": args}
    job.run()
    assert np.array_equal(job.stored(), np.full((1, 4, 10, 12), 2.5))
    args["order"] = "F"
    with pytest.raises(ResumeError, match=r"input\.args was"):
        job.run()
