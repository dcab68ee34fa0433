"""Norms in channels-last against torch's in float64."""

import pytest
import torch
from torch import nn

from blockpredict.engine.kernels.onednn import fast_convolutions

CPU, LAST = torch.device("cpu"), torch.channels_last_3d
NORMS = {
    "instance": lambda: nn.InstanceNorm3d(6, affine=True),
    "bare": lambda: nn.InstanceNorm3d(6),
    "running": lambda: nn.InstanceNorm3d(6, track_running_stats=True).eval(),
    "group": lambda: nn.GroupNorm(2, 6, eps=0.1),
}


def norm_of(name):
    torch.manual_seed(0)
    layer = NORMS[name]().requires_grad_(False)
    for parameter in layer.parameters():
        parameter.uniform_(-2, 2)
    return layer


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("shape", [(3, 4, 5), (31, 43, 47)])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 3e-5), (torch.bfloat16, 0.13)])
def test_a_norm_stays_in_channels_last_and_keeps_its_digits(name, shape, dtype, bound):
    layer = norm_of(name)
    x = torch.randn(2, 6, *shape) + 30 + torch.linspace(0, 2, shape[0]).view(-1, 1, 1)
    x = x.to(dtype, memory_format=LAST)
    with fast_convolutions(CPU):
        found = layer(x)
    assert (found.dtype, found.is_contiguous(memory_format=LAST)) == (dtype, True)
    torch.testing.assert_close(found.double(), layer.double()(x.double()), rtol=0, atol=bound)


def test_a_blank_tile_is_normalised_to_about_0():
    x = torch.full((1, 6, 64, 96, 96), 0.7).contiguous(memory_format=LAST)
    with fast_convolutions(CPU):
        assert norm_of("bare")(x).abs().max() < 1e-3


def test_equal_values_as_in_padding_do_not_add_up_their_rounding():
    layer, x = norm_of("bare"), torch.randn(4, 6, 32, 32, 32)
    x[:, :, :, 8:] = 3 * torch.randn(4, 6, 1, 1, 1)
    with fast_convolutions(CPU):
        found = layer(x.contiguous(memory_format=LAST))
    torch.testing.assert_close(found.double(), layer(x.double()), rtol=5e-7, atol=5e-7)


def test_the_operators_of_an_exported_model_stay_in_channels_last():
    x, aten = (torch.randn(1, 6, 20, 30, 30) + 30).contiguous(memory_format=LAST), torch.ops.aten
    for call in (
        lambda x: aten.group_norm.default(x, 3),
        lambda x: aten.native_group_norm.default(x, None, None, 1, 6, 18000, 3, 1e-5)[0],
        lambda x: aten.instance_norm.default(x, None, None, None, None, True, 0.1, 1e-5, True),
    ):
        with fast_convolutions(CPU):
            found = call(x)
        assert found.is_contiguous(memory_format=LAST)
        torch.testing.assert_close(found.double(), call(x.double()), rtol=0, atol=3e-5)
