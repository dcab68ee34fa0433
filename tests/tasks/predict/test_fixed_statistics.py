"""`model.statistics: fixed`, and the calibration that it rests on."""

import itertools

import numpy as np
import pytest

from tests.jobs import noise
from tests.tasks.predict import normed_nets
from tests.tasks.predict.normed_nets import normed, with_statistics_of

TILE = (8, 16, 16)


def textured(shape=(16, 32, 32), seed=0):
    """Noise whose contrast rises along x, so that tiles differ in their statistics."""
    return (noise(shape, seed) * np.linspace(0.2, 1, shape[-1])).astype(np.uint8)


def tiles_of(raw, shape=TILE):
    corners = itertools.product(*map(range, [0] * 3, raw.shape, shape))
    return [raw[tuple(map(slice, corner, np.add(corner, shape)))] for corner in corners]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


@pytest.fixture
def fixed(job):
    job.set_raw(textured())
    factory = f"{normed_nets.__file__}:normed"
    job.settings["model"] = {"factory": factory, "input_shape": TILE, "statistics": "fixed"}
    job.settings["blocks"]["shape"] = [16, 16, 16]
    return job


def test_the_result_is_one_pass_with_the_mean_statistics_of_the_tiles(fixed):
    planned = fixed.cli("plan").out
    assert "exact: equal to one pass" in planned
    assert "Sweep" in planned
    fixed.run()
    assert_close(fixed.stored(), with_statistics_of(normed(), tiles_of(fixed.raw), fixed.raw))
    assert fixed.cli("verify").code == 0
