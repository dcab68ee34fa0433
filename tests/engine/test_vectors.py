"""`model.vectors`: flips and planes keep the channels that hold a direction, or are refused."""

import numpy as np
import pytest
import torch
from torch import nn

import blockpredict
from blockpredict.errors import ConfigError, ResumeError
from tests.models.test_odd_nets import run_half

PLANES = ["yx", "zx", "zy"]


class Slopes(nn.Module):
    """A 2D net that gives the slope along y, the slope along x, the value, and zeros."""

    def __init__(self, sigmoid=False):
        super().__init__()
        self.last, kernel = nn.Sigmoid() if sigmoid else nn.Identity(), torch.zeros(4, 1, 3, 3)
        kernel[0, 0, :, 1] = kernel[1, 0, 1] = torch.tensor([-1.0, 0, 1])
        kernel[2, 0, 1, 1] = 1
        self.register_buffer("kernel", kernel)

    def forward(self, x):
        return self.last(torch.conv2d(x, self.kernel))


def use(job, **settings):
    """Return the slopes along z, y and x, and the values."""
    job.settings["model"] = {"factory": f"{__file__}:Slopes", **settings}
    slopes = np.gradient(np.pad(job.raw / 255, 1))
    return [2 * slope[1:-1, 1:-1, 1:-1] for slope in slopes] + [job.raw / 255]


@pytest.mark.parametrize(
    "settings",
    [
        {"flips": "yx"},
        {"flips": "x", "activation": "sigmoid"},
        {"flips": "yx", "overlap": 0.25, "input_shape": [10, 10]},
        {"planes": PLANES},
        {"planes": PLANES, "flips": "y", "activation": "sigmoid"},
        {"planes": ["zx", "zy"], "flips": "yx", "overlap": 0.25, "input_shape": [10, 10]},
    ],
)
def test_slopes_are_the_same_in_every_view(job, settings):
    vectors = {"y": [0], "x": [1]} | ({"z": [3]} if "planes" in settings else {})
    z, y, x, value = use(job, vectors=vectors, **settings)
    job.run()
    expected = np.stack([y, x, value, z * ("z" in vectors)])
    if "activation" in settings:
        expected = 1 / (1 + np.exp(-expected))
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "output", "words"),
    [
        ({"flips": "x"}, {}, r"model\.vectors .* \{x: \[1\]\}"),
        ({"planes": PLANES}, {}, r"model\.vectors .* \{y: \[0\], x: \[1\]\}"),
        ({"flips": "y", "args": {"sigmoid": True}}, {}, r"\{y: \[0\]\}"),
        ({"flips": "y", "args": {"sigmoid": True}, "vectors": {"y": [0]}}, {}, "about 0.5"),
        ({"flips": "y", "vectors": {"y": [4]}}, {}, "gives 4 channel"),
        ({"flips": "y", "vectors": {"y": [0], "x": [0]}}, {}, "twice"),
        ({"flips": "y", "vectors": {"y": [0]}, "activation": "softmax"}, {}, "softmax"),
        ({"planes": PLANES, "vectors": {"y": [0]}}, {}, "as many channels"),
        ({"planes": PLANES, "vectors": {"y": [0], "x": [1]}}, {"channels": [0]}, "Add that"),
    ],
)
def test_what_would_spoil_a_direction_is_refused(job, settings, output, words):
    use(job, **settings)
    job.settings["output"] |= output
    with pytest.raises(ConfigError, match=words):
        job.run()


def test_a_direction_that_is_not_stored_needs_no_key(job):
    use(job, flips="x")
    job.settings["output"]["channels"] = [0, 2]
    assert blockpredict.plan(job.config).exact


def test_saying_that_there_are_none_is_no_change(job, monkeypatch):
    job.settings["model"]["flips"] = "x"
    run_half(job, monkeypatch)
    job.settings["model"]["vectors"] = {"x": [0]}
    with pytest.raises(ResumeError, match=r"model\.vectors was not set"):
        job.run()
    job.settings["model"]["vectors"] = {}
    assert job.run().computed == 10
