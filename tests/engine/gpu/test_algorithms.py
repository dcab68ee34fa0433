"""The layouts and algorithms of convolution among which a GPU chooses."""

import pytest
import torch

from blockpredict.engine import network
from blockpredict.engine.kernels import choices, convolutions, timing

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", ["first", "last"])
def test_tiles_are_exact_in_the_layout_that_timing_picks(job, monkeypatch, layout):
    timed = []

    def pick(work, device, names, cost):
        timed.extend(map(cost, names))
        return layout

    monkeypatch.setattr(network, "_TIMED_FROM", 0)
    monkeypatch.setattr(network, "fastest", pick)
    job.settings["model"]["sweep"] = False
    job.run()
    job.assert_exact()
    assert len(timed) == 2


def test_every_form_of_a_convolution_equals_that_of_the_cpu():
    weight, bias, x = torch.randn(12, 5, 3, 3, 3), torch.randn(12), torch.randn(1, 5, 4, 6, 7)
    layer = convolutions.Convolution(weight.cuda(), bias.cuda(), [1] * 3, [0] * 3, [1] * 3, 1)
    algorithms = convolutions.algorithms_on_a_gpu(layer)
    assert list(algorithms) == ["direct", "channels first", "padded channels"]
    for build in algorithms.values():
        torch.testing.assert_close(
            build()(x.cuda()).cpu(), torch.conv3d(x, weight, bias), rtol=0, atol=0.05
        )


def test_a_layer_is_timed_once_for_inputs_of_one_size(monkeypatch, tmp_path):
    monkeypatch.setattr(choices, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(timing, "_LEAST_FLOPS", 0)
    timed, weight, x = [], torch.randn(12, 5, 3, 3), torch.randn(1, 5, 6, 7)
    monkeypatch.setattr(timing, "seconds_for", lambda run, _: -len(timed.append(run()) or timed))
    layer = convolutions.Convolution(weight.cuda(), None, [1] * 2, [0] * 2, [1] * 2, 1, slope=0)
    for _ in range(2):
        found = convolutions.make_convolution(layer, "tf32")(x.cuda()).cpu()
        torch.testing.assert_close(found, torch.conv2d(x, weight).relu(), rtol=0, atol=0.05)
    assert len(timed) == 3
    assert (tmp_path / "choices.txt").read_text().endswith("padded channels")
