"""The int8 convolution against float64, and `precision: int8` in whole jobs."""

import numpy as np
import pytest
import torch
from torch import nn

from blockpredict.engine.build import emulation_warning
from blockpredict.engine.kernels import int8
from blockpredict.engine.kernels.direct import Convolution
from blockpredict.engine.kernels.int8_layers import measure_ranges
from tests.jobs import noise

GEOMETRIES = {  # kernel, stride, padding, dilation
    "valid": ((3, 3, 3), [1] * 3, [0] * 3, [1] * 3),
    "strided": ((1, 3, 4), [1, 2, 3], [0, 1, 2], [1] * 3),
    "dilated": ((5, 1, 2), [3, 1, 1], [2, 0, 1], [2, 1, 14]),
    "flat": ((3, 3), [1, 2], [2, 1], [2, 1]),
}


def whole_numbers(name):
    """Return a layer and an input that int8 holds exactly, for a range of -55 to 200."""
    torch.manual_seed(0)
    kernel, *sizes = GEOMETRIES[name]
    weight = torch.randint(-127, 128, (21, 9, *kernel)).float()
    weight[:, 0], weight[4] = 127, 0
    x = torch.randint(-55, 201, (2, 9, *(6, 11, 13)[-len(kernel) :])).float()
    return Convolution(weight, torch.randn(21), *sizes, 1, slope=1 / kernel[0]), x


def assert_exact(layer, x):
    convolve = torch.conv3d if x.ndim == 5 else torch.conv2d
    exact = convolve(x.double(), layer.weight.double(), layer.bias.double(), *layer.settings[:3])
    exact = torch.nn.functional.leaky_relu(exact, layer.slope)
    found = int8.int8_convolution(layer, (-55, 200))(x)
    torch.testing.assert_close(found.double(), exact, rtol=1e-6, atol=0.1, equal_nan=True)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("is_emulated", [False, True])
def test_sums_are_exact_on_any_cpu(name, is_emulated, monkeypatch):
    if is_emulated:
        monkeypatch.setattr(int8, "has_int8_arithmetic", lambda: False)
    assert_exact(*whole_numbers(name))


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("count", [4, 400])
def test_nothing_is_clipped_and_nan_stays_nan(name, count):
    layer, x = whole_numbers(name)
    values = x.view(-1)
    values[torch.randint(len(values), (count,))] = torch.randint(-900, 900, (count,)).float()
    values[0], values[-1], values[777], values[1500] = 201, -56, torch.nan, torch.inf
    assert_exact(layer, x)


def test_a_kernel_may_see_nothing_but_padding():
    layer = Convolution(torch.ones(3, 9, 1, 3, 1), None, [2] * 3, [0, 1, 1], [2, 1, 2], 1)
    assert not int8.int8_convolution(layer, (0, 3))(torch.rand(1, 9, 8, 12, 1)).any()


def test_a_result_has_the_same_bits_in_any_tile():
    torch.manual_seed(0)
    layer = Convolution(torch.randn(12, 12, 3, 3, 3), torch.randn(12), [1] * 3, [0] * 3, [1] * 3, 1)
    convolve, x = int8.int8_convolution(layer, (-2.1, 2.3)), torch.randn(1, 12, 8, 20, 30)
    assert torch.equal(convolve(x[..., 1:, 3:, 7:]), convolve(x)[..., 1:, 3:, 7:])


def test_emulated_int8_is_warned_of(monkeypatch):
    monkeypatch.setattr("blockpredict.engine.build.has_int8_arithmetic", lambda: False)
    assert "VNNI" in emulation_warning("int8", torch.device("cpu"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_a_range_leaves_out_a_hot_tile_and_nan():
    tiles = [[torch.rand(1, 8, 16, 16) * top] for top in (1, 1, 1, 1, 1000)]
    tiles[0][0][0, 0, 0, 0] = torch.nan
    ranges = measure_ranges(torch.jit.script(nn.Conv2d(8, 2, 1)), tiles)
    np.testing.assert_allclose(*ranges.values(), [0, 1], atol=0.04)


def net():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv3d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv3d(8, 16, 3, 2, 1),
        nn.LeakyReLU(),
        nn.ConvTranspose3d(16, 8, 4, 2, 1),
        nn.Conv3d(8, 2, 1),
    )


@pytest.fixture
def quantized(job):
    job.set_raw(noise((16, 24, 32)))
    job.settings["model"] = {"factory": f"{__file__}:net", "input_shape": [8, 16, 16]}
    return job


def test_int8_is_near_float32_whatever_the_blocks_and_the_runner(quantized):
    results = []
    for precision, sweep, block in [
        ("tf32", True, [16, 24, 32]),
        ("int8", True, [16, 24, 32]),
        ("int8", True, [8, 8, 16]),
        ("int8", False, [8, 12, 32]),
    ]:
        quantized.settings["model"] |= {"precision": precision, "sweep": sweep}
        quantized.settings["blocks"]["shape"] = block
        assert "tiles in place" not in quantized.cli("run", "--serial", "--overwrite").err
        results.append(quantized.stored())
    exact, first, *others = results
    assert 1e-5 < np.abs(first - exact).max() < 0.03 * np.abs(exact).max()
    for other in others:
        np.testing.assert_allclose(other, first, rtol=0, atol=1e-6)
    assert quantized.cli("verify").code == 0


@pytest.mark.parametrize(
    ("section", "setting", "words"),
    [("workers", {"device": "cuda"}, "only a CPU"), ("model", {"compile": True}, "compile int8")],
)
def test_int8_is_refused_where_it_cannot_run(quantized, section, setting, words):
    quantized.settings["model"]["precision"] = "int8"
    quantized.settings.setdefault(section, {}).update(setting)
    assert words in quantized.cli("plan").err
