"""Each algorithm of a convolution against torch's in float64, and the choice between algorithms."""

import contextlib

import pytest
import torch

from blockpredict.engine.build import emulation_warning
from blockpredict.engine.kernels import choices, convolutions, timing, winograd
from blockpredict.engine.kernels.convolutions import (
    algorithms_of,
    fold_batch_norm,
    make_convolution,
)
from blockpredict.engine.kernels.direct import Convolution, direct
from blockpredict.engine.kernels.onednn import fast_convolutions
from blockpredict.engine.kernels.transposed import by_phase
from blockpredict.engine.kernels.tuned_layers import TunedLayers
from blockpredict.engine.runners.tiles import _in_powers_of_two

CPU = torch.device("cpu")


def layer_of(shape, padding=0):
    torch.manual_seed(0)
    ndim = len(shape) - 2
    return Convolution(
        torch.randn(shape), torch.randn(shape[0]), [1] * ndim, [padding] * ndim, [1] * ndim, 1
    )


def assert_convolves(convolve, layer, x):
    exact = torch.conv3d if x.ndim == 5 else torch.conv2d
    expected = exact(x.double(), layer.weight.double(), layer.bias.double(), 1, layer.padding)
    bound = 1e-5 * float(expected.abs().max())
    torch.testing.assert_close(convolve(x).double(), expected, rtol=0, atol=bound)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(
    "shape",
    [
        (5, 1, 3, 3, 3),
        (12, 7, 3, 2),
        (33, 36, 3, 3, 3),
        (33, 36, 2, 3, 1),
        (33, 36, 1, 3, 3),
        (33, 36, 3, 3),
    ],
)
def test_every_form_equals_the_convolution(shape, padding, monkeypatch):
    for name, value in {"_BAND_VALUES": 0, "_LEAST_VOXELS": 24, "_PLANES": 3}.items():
        monkeypatch.setattr(winograd, name, value)
    layer = layer_of(shape, padding)
    algorithms = [build() for build in algorithms_of(layer, "tf32").values()]
    assert len(algorithms) == (3 if shape[-2:] == (3, 3) and shape[0] > 20 else 2)
    for algorithm in [*algorithms, convolutions._with_padded_channels(layer)]:
        for size in [(3, 10, 6), (11, 3, 7), (6, 9, 3), (21, 6, 6), (3, 3, 3)]:
            assert_convolves(algorithm, layer, torch.randn(2, shape[1], *size[5 - len(shape) :]))


@pytest.mark.parametrize(
    ("kernel", "stride", "output_padding"),
    [
        ((3, 3, 3), (2, 2, 2), (1, 0, 1)),
        ((1, 3, 2), (1, 3, 2), (0, 0, 0)),
        ((4, 1, 5), (2, 3, 3), (0, 2, 2)),
        ((3, 2), (1, 2), (0, 1)),
        ((6, 6), (2, 2), (0, 0)),
    ],
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_transposed_convolution_by_phase_equals_torchs(kernel, stride, output_padding, has_bias):
    torch.manual_seed(0)
    ndim, weight = len(kernel), torch.randn(5, 3, *kernel).double()
    bias = torch.randn(3).double() if has_bias else None
    padding = [(side - 1) // 2 * has_bias for side in kernel]
    algorithm = by_phase(
        Convolution(weight, bias, stride, padding, [1] * ndim, 1, output_padding), direct
    )
    exact = torch.conv_transpose3d if ndim == 3 else torch.conv_transpose2d
    for size in [(1, 4, 7), (3, 1, 2)]:
        x = torch.randn(2, 5, *size[-ndim:]).double()
        torch.testing.assert_close(
            algorithm(x), exact(x, weight, bias, stride, padding, output_padding)
        )


def test_strict_float32_never_uses_winograd():
    assert list(algorithms_of(layer_of((64, 64, 3, 3, 3)), "float32")) == ["direct"]


def test_winograd_takes_16_bits_and_sums_in_32():
    layer, x = layer_of((32, 32, 3, 3, 3), 1).to(torch.bfloat16), torch.randn(1, 32, 5, 9, 10)
    found = winograd.Winograd(layer, along_x=True)(x.bfloat16())
    exact = torch.conv3d(x.bfloat16().float(), layer.weight.float(), layer.bias.float(), 1, 1)
    torch.testing.assert_close(found, exact.bfloat16(), rtol=2**-7, atol=1e-3)


def test_a_layer_is_timed_once_on_a_corner_of_its_input(monkeypatch, tmp_path):
    monkeypatch.setattr(choices, "cache_folder", lambda: tmp_path)
    for name, value in {"_SAMPLE_FLOPS": 1, "_LEAST_SAMPLE": 256, "_SAMPLE_CHANNELS": 24}.items():
        monkeypatch.setattr(convolutions, name, value)
    timed = []
    monkeypatch.setattr(timing, "seconds_for", lambda run, _: -len(timed.append(run()) or timed))
    layer, x = layer_of((32, 32, 3, 3, 3)), torch.randn(1, 32, 6, 30, 30)
    for _ in range(2):
        assert_convolves(make_convolution(layer, "tf32"), layer, x)
    assert [result.numel() <= 24 * 512 for result in timed] == [True] * 3
    assert (tmp_path / "choices.txt").read_text().endswith("winograd yx")


def test_a_folded_batch_norm_equals_the_two_layers():
    weight, x = layer_of((4, 2, 3, 3)).weight, torch.randn(1, 2, 5, 5)
    mean, var, gamma, beta = torch.rand(4, 4) + 0.5
    expected = torch.nn.functional.batch_norm(
        torch.conv2d(x, weight), mean, var, gamma, beta, eps=0.1
    )
    folded = fold_batch_norm(weight, None, mean, var, gamma, beta, 0.1)
    torch.testing.assert_close(torch.conv2d(x, *folded), expected)


@torch.no_grad()
def test_a_tuned_layer_follows_a_change_of_its_weights(monkeypatch):
    monkeypatch.setattr(timing, "fastest", lambda *_: "winograd yx")
    module, x = torch.nn.Conv3d(32, 32, 3), torch.randn(1, 32, 6, 14, 14)
    tuned = TunedLayers("tf32")
    for _ in range(2):
        with tuned:
            result = module(x)
        torch.testing.assert_close(result, module(x), rtol=0, atol=1e-4)
        assert not torch.equal(result, module(x))
        module.weight.neg_()


@torch.no_grad()
def test_tuned_layers_follow_autocast():
    net = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.ConvTranspose2d(8, 4, 4, 2, 1))
    x = torch.randn(2, 4, 9, 9)
    with torch.autocast("cpu", torch.bfloat16), TunedLayers("bfloat16"):
        found = net(x)
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.float(), net(x), rtol=0, atol=0.02)


@torch.no_grad()
@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize(
    ("dtype", "settings", "shape"),
    [
        (torch.bfloat16, {"padding": 1}, (1, 8, 17)),
        (torch.float32, {"stride": (1, 1, 2)}, (5, 9, 3)),
    ],
)
def test_the_shapes_that_onednn_gets_wrong_are_right(is_tuned, dtype, settings, shape):
    module, x = torch.nn.Conv3d(1, 32, 3, **settings).double(), torch.randn(1, 1, *shape).double()
    expected = module(x)
    module.to(dtype, memory_format=torch.channels_last_3d)
    with fast_convolutions(CPU), TunedLayers("tf32") if is_tuned else contextlib.nullcontext():
        found = module(x.to(dtype, memory_format=torch.channels_last_3d))
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=0.03)


def test_a_gpu_gets_batches_in_powers_of_two():
    batches = _in_powers_of_two(list(range(23)), most=10)
    assert [len(batch) for batch in batches] == [8, 8, 4, 2, 1]
    assert [tile for batch in batches for tile in batch] == list(range(23))


@pytest.mark.parametrize(
    ("precision", "major", "warns"),
    [("bfloat16", 7, True), ("bfloat16", 8, False), ("float16", 7, False)],
)
def test_emulated_bfloat16_is_warned_of(monkeypatch, precision, major, warns):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert bool(emulation_warning(precision, torch.device("cuda"))) == warns
