"""Nets with habits that a trace, another memory layout or a faster kernel could get wrong."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import blockpredict
from blockpredict.engine.kernels import convolutions
from blockpredict.engine.kernels.convolutions import make_convolution
from blockpredict.engine.kernels.direct import Convolution
from blockpredict.errors import ConfigError, ModelError
from blockpredict.models.results import select_result
from tests import nets
from tests.engine.test_flips import collect_sweep_failures
from tests.jobs import noise, write_volume
from tests.reference import whole_pass


class Habit(nn.Module):
    """Two convolutions, joined by the method that `name` gives."""

    def __init__(self, name):
        super().__init__()
        self.name, self.first, self.second = name, nn.Conv3d(1, 4, 1), nn.Conv3d(4, 4, 3, padding=1)
        self.register_buffer("gain", torch.arange(4.0).view(4, 1, 1, 1))

    def forward(self, x):
        return getattr(self, self.name)(self.first(x - 0.2))

    def moves_itself(self, y):
        self.to(y.device)
        self.gain = self.gain.type_as(y)
        return self.second(y) * self.gain

    def hooked(self, y):
        with self.second.register_forward_hook(lambda _, __, result: result.clamp(max=0.3)):
            return self.second(y)

    def assigns_data(self, y):
        y.data = self.second(y).data
        return y

    def after_contiguous(self, y):
        return self.second(y.contiguous().relu_()) + y

    def before_contiguous(self, y):
        z = y.contiguous()
        y.relu_()
        return self.second(z)

    def after_a_real_copy(self, y):
        return self.second(y.movedim(1, -1).contiguous().relu_().movedim(-1, 1)) + y

    def after_reshape(self, y):
        y.reshape(len(y), 2, 2, *y.shape[2:]).clamp_(-0.1, 0.1)
        return self.second(y)

    def adds_neighbours_to_an_alias(self, y):
        y.contiguous().add_(self.second(y))
        return y

    def after_float(self, y):
        return self.second(y.float().relu_()) + y

    def clamps_data(self, y):
        y.data.clamp_(-0.1, 0.1)
        return self.second(y)

    def sets(self, y):
        return y.set_(self.second(y))

    def copies(self, y):
        return y.detach().copy_(self.second(y)) + y

    def writes_out(self, y):
        z = self.second(y)
        torch.add(z, 1, out=y)
        return y * z

    def reshapes_in_place(self, y):
        return self.second(y).unsqueeze_(1).sum(1)

    def accumulates(self, y):
        total = y.new_zeros(y.shape)
        total += self.second(y)
        return total

    def changes_a_constant(self, y):
        gain = self.gain.clone()
        y = y * gain
        return self.second(y) * gain.add_(1)

    def zeroes_a_face(self, y):
        y[..., 0] = 0
        return self.second(y)

    def changes_a_crop(self, y):
        y.mT[..., 1:].relu_()
        return self.second(y)

    def changes_a_base(self, y):
        view = y.mT
        y += self.second(y)
        return view.mT

    def decays(self, y):
        self.second.weight.data *= 0.9
        return self.second(y)

    def dies(self, y):
        if min(y.shape[2:]) < 4:
            os._exit(0)
        return self.second(y)


def habit(name):
    return nets.seeded(lambda: Habit(name))


def use(job, name, **settings):
    job.set_raw(noise((8, 20, 20)))
    job.settings["model"] = {"factory": f"{__file__}:habit", "args": {"name": name}, **settings}


def assert_one_pass(job, net):
    expected = whole_pass(net, job.raw, (0, 0, 0), (1, 1, 1))
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


SWEPT = ["moves_itself", "hooked", "assigns_data", "clamps_data", "copies", "changes_a_base"]
TILED = [
    *("after_contiguous", "before_contiguous", "after_a_real_copy", "after_reshape", "after_float"),
    *("adds_neighbours_to_an_alias", "sets", "writes_out"),
    *("reshapes_in_place", "accumulates", "changes_a_constant", "zeroes_a_face", "changes_a_crop"),
]


@pytest.mark.parametrize("name", SWEPT + TILED)
def test_each_habit_gives_the_nets_own_pass(job, monkeypatch, name):
    use(job, name)
    failures, plan = collect_sweep_failures(monkeypatch), blockpredict.plan(job.config)
    assert plan.exact
    assert (plan.why_tiles is None) == (name in SWEPT)
    job.run()
    assert_one_pass(job, habit(name))
    assert not failures


class Aliases(nn.Conv3d):
    def forward(self, x):
        y = self._conv_forward(x - 0.5, self.weight, self.bias)
        return y.contiguous().relu_() + y


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_that_changes_an_alias_gives_its_own_pass(job):
    net = nets.seeded(lambda: Aliases(1, 4, 3, padding=1))
    torch.jit.script(net).save(job.folder / "net.pt")
    job.settings["model"] = {"file": "net.pt"}
    job.run()
    assert_one_pass(job, net)


def test_16_bits_are_refused_where_they_would_part_two_aliases(job):
    use(job, "after_float", precision="bfloat16")
    with pytest.raises(ConfigError, match=r"Set model\.precision"):
        job.run()


def test_a_weight_that_each_pass_changes_through_data_is_state(job):
    use(job, "decays")
    assert "has state" in blockpredict.plan(job.config).why_inexact[0]


def test_a_net_that_ends_the_process_runs_once_it_has_an_input_shape(job):
    use(job, "dies")
    with pytest.raises(ModelError, match=r"shape \[1, 1, 1\] .*\n.*model\.input_shape"):
        job.run()
    job.settings["model"]["input_shape"] = [4, 6, 6]
    job.run()
    assert_one_pass(job, habit("dies"))


class DimsForOneValue(nn.Module):
    def forward(self, x):
        return x / 2 if (x == 1).any() else x * 1


def test_a_dependence_that_only_later_data_shows_stops_the_run(job):
    raw = noise((12, 30, 40))
    raw[-1, -1, -1] = 255
    job.set_raw(raw)
    job.settings["model"] = {"factory": f"{__file__}:DimsForOneValue"}
    with pytest.raises(blockpredict.IncompleteError, match="overlapping tiles disagree"):
        job.run()


@pytest.mark.parametrize("marker", [torch.nan, torch.inf, -3e38])
def test_no_form_of_a_convolution_spreads_a_marker_for_no_data(monkeypatch, marker):
    monkeypatch.setattr(convolutions, "_LEAST_FLOPS", 0)
    x = torch.rand(1, 32, 13, 13)
    x[0, 0, 6, 6] = marker
    weight, plain = torch.randn(32, 32, 3, 3) / 20, ([1, 1], [0, 0], [1, 1], 1)
    forms = [(make_convolution(Convolution(weight, None, *plain), "tf32"), torch.conv2d(x, weight))]
    spread = make_convolution(Convolution(weight, None, [2, 2], *plain[1:], [0, 0]), "tf32")
    for form, expected in [*forms, (spread, torch.conv_transpose2d(x, weight, stride=2))]:
        clear = (expected.abs() < 100).all(1, keepdim=True).expand_as(expected)
        torch.testing.assert_close(form(x)[clear], expected[clear], rtol=0, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"overlap": 0.5, "input_shape": [4, 12, 12]}])
def test_nan_beyond_the_masks_context_changes_nothing(job, settings):
    use(job, "hooked", **settings)
    _, y, x = np.indices(job.raw.shape)
    clean, inside = job.raw.astype(np.float32) / 255, y + x <= 20
    job.settings["input"]["normalize"] = "none"
    placed = {"resolution": [40, 4, 4], "offset": [80, 8, 12], "units": ["nm"] * 3}
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside.astype("u1"), **placed)
    job.set_raw(clean)
    job.run()
    expected = job.stored()
    job.set_raw(np.where(y + x > 22, np.float32("nan"), clean))
    job.run(overwrite=True)
    np.testing.assert_allclose(job.stored(), expected, rtol=0, atol=1e-5)


@dataclass
class Extra:
    flow: torch.Tensor
    loss: None = None


A, B, C = torch.eye(3)
NESTED = {"maps": [A, B], "extra": Extra(C), "a/b": (None, A)}


@pytest.mark.parametrize(
    ("select", "expected"),
    [("maps/0", A), ("maps/-1", B), ("0/1", B), ("extra", C), (1, C), ("a/b/1", A)],
)
def test_a_path_reaches_a_nested_result(select, expected):
    assert select_result(NESTED, select) is expected


@pytest.mark.parametrize("select", [None, "maps", "maps/2", "extra/loss", "maps/0/0"])
def test_an_unclear_select_is_answered_with_every_path(select):
    with pytest.raises(ConfigError, match="one of: maps/0, maps/1, extra/flow, a/b/1"):
        select_result(NESTED, select)
