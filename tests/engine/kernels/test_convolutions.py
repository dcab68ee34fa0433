"""Each algorithm of a convolution against torch's in float64."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from blockpredict.engine.build import emulation_warning
from blockpredict.engine.kernels import convolutions
from blockpredict.engine.kernels.convolutions import fold_batch_norm, make_convolution
from blockpredict.engine.kernels.direct import Convolution, direct
from blockpredict.engine.kernels.machine_code import is_x86
from blockpredict.engine.kernels.onednn import fast_convolutions
from blockpredict.engine.kernels.transposed import by_phase, phase_after_phase
from blockpredict.engine.kernels.tuned_layers import TunedLayers
from blockpredict.engine.kernels.winograd import Winograd
from blockpredict.engine.runners.tiles import _in_powers_of_two

CPU = torch.device("cpu")
on_x86 = pytest.mark.skipif(not is_x86(), reason="Winograd's convolution needs AVX2")


def layer_of(shape, padding=0):
    torch.manual_seed(0)
    ndim = len(shape) - 2
    return Convolution(
        torch.randn(shape), torch.randn(shape[0]), [1] * ndim, [padding] * ndim, [1] * ndim, 1
    )


def assert_convolves(convolve, layer, x):
    exact = torch.conv3d if x.ndim == 5 else torch.conv2d
    expected = exact(x.double(), layer.weight.double(), layer.bias.double(), 1, layer.padding)
    expected = torch.nn.functional.leaky_relu(expected, layer.slope)
    bound = 1e-5 * float(expected.abs().max())
    torch.testing.assert_close(convolve(x).double(), expected, rtol=0, atol=bound)


@on_x86
@pytest.mark.parametrize(("padding", "slope"), [(0, 1), (1, 0), (3, -0.5)])
@pytest.mark.parametrize(
    "shape", [(5, 4, 3, 3, 3), (17, 33, 3, 3, 3), (100, 16, 1, 3, 3), (200, 130, 3, 3)]
)
def test_winograd_equals_the_convolution(shape, padding, slope):
    layer = replace(layer_of(shape, padding), slope=slope)
    for algorithm in [Winograd(layer), convolutions._with_padded_channels(layer)]:
        for size in [(3, 10, 6), (11, 3, 7), (21, 9, 3), (4, 15, 19), (3, 3, 3)]:
            x = torch.randn(2, *size[5 - len(shape) :], shape[1] + 1).movedim(-1, 1)
            x[:, 0] = torch.nan  # beside the view
            assert_convolves(algorithm, layer, x[:, 1:])
        assert_convolves(algorithm, layer, x[:, 1:].contiguous())


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="it is native")
def test_winograd_equals_it_with_shorter_vectors():
    code = f"from {__name__} import *; test_winograd_equals_the_convolution((60, 9, 3, 3, 3), 1, 0)"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@on_x86
def test_winograd_has_the_same_bits_on_any_number_of_threads():
    convolve, x = Winograd(layer_of((20, 20, 3, 3, 3))), torch.randn(1, 20, 19, 22, 30)
    results, usual = [], torch.get_num_threads()
    for threads in (1, 5, usual):
        torch.set_num_threads(threads)
        results.append(convolve(x))
    assert torch.equal(results[0], results[1])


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
    layer = Convolution(weight, bias, stride, padding, [1] * ndim, 1, output_padding, slope=0)
    exact = torch.conv_transpose3d if ndim == 3 else torch.conv_transpose2d
    for form in [by_phase] if 1 in kernel[1:] else [by_phase, phase_after_phase]:
        for size in [(1, 4, 7), (3, 1, 2)]:
            x = torch.randn(2, 5, *size[-ndim:]).double()
            expected = exact(x, weight, bias, stride, padding, output_padding).relu()
            torch.testing.assert_close(form(layer, direct)(x), expected)


@on_x86
def test_only_strict_float32_never_uses_winograd():
    layer, x = layer_of((32, 32, 3, 3, 3)), torch.randn(1, 32, 6, 14, 14)
    assert torch.equal(make_convolution(layer, "float32")(x), direct(layer)(x))
    assert torch.equal(make_convolution(layer, "tf32")(x), Winograd(layer)(x))


@on_x86
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_winograd_takes_16_bits_and_sums_in_32(dtype):
    layer, x = layer_of((20, 20, 3, 3, 3), 1).to(dtype), torch.randn(1, 20, 5, 9, 10).to(dtype)
    assert torch.equal(Winograd(layer)(x), Winograd(layer)(x.float()).to(dtype))


def test_a_folded_batch_norm_equals_the_two_layers():
    weight, x = layer_of((4, 2, 3, 3)).weight, torch.randn(1, 2, 5, 5)
    mean, var, gamma, beta = torch.rand(4, 4) + 0.5
    expected = torch.nn.functional.batch_norm(
        torch.conv2d(x, weight), mean, var, gamma, beta, eps=0.1
    )
    folded = fold_batch_norm(weight, None, mean, var, gamma, beta, 0.1)
    torch.testing.assert_close(torch.conv2d(x, *folded), expected)


@on_x86
@torch.no_grad()
def test_a_tuned_layer_follows_a_change_of_its_weights():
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
