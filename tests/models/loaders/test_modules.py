"""Factories, modules in memory, and their digests."""

import os
import random
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.models.loaders import load_model
from blockpredict.models.loaders.in_memory import wrap_module
from tests.models.loaders import nets
from tests.models.loaders.nets import noise, trained

X = noise(1, 1, 8, 8)


def from_source(folder, body, weights=(), **args):
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(f"import torch\nfrom torch import nn\n{body}\n")
    paths = [folder / f"{index}.pt" for index in range(len(weights))]
    for net, path in zip(weights, paths, strict=True):
        torch.save(net.state_dict(), path)
    return load_model(ModelConfig(factory=f"{folder}/net.py:build", weights=paths, args=args))


def conv(seed=0, **options):
    return trained(lambda: nn.Conv2d(1, 1, 3, **options), seed)


BUFFERED = """
def build():
    net = nn.Conv2d(1, 1, 3)
    net.register_buffer("table", {}, persistent=False)
    return net
"""


@pytest.mark.parametrize(
    "body",
    [
        "def build(): return nn.LazyConv2d(1, 3)",
        "def build(): return nn.Conv2d(1, 1, 3).half()",
        "def build(): return nn.DataParallel(nn.Conv2d(1, 1, 3))",
        "net = nn.Conv2d(1, 1, 3)\ndef build(): return net",
        BUFFERED.format("torch.full([2], -torch.inf)"),
    ],
    ids=["lazy", "half", "parallel", "cached", "infinite mask"],
)
def test_each_member_gets_its_own_weights(body, tmp_path):
    originals = [conv(1), conv(2)]
    members = from_source(tmp_path, body, originals).members
    for member, original in zip(members, originals, strict=True):
        assert torch.equal(member(X), original(X))
        assert not member.training


@pytest.mark.parametrize(
    ("body", "weights", "message"),
    [
        ("def build(): return nn.Conv2d(1, 1, 3)", 0, "other parameters on a second call"),
        ("def build(): return nn.LazyConv2d(1, 3)", 0, "lazy layers with no values: weight"),
        ("def build(): return 3", 0, "returned a int"),
        ("def build(depth): pass", 0, "called with no arguments, failed with TypeError.*depth"),
        ("def build(): raise SystemExit(2)", 0, "SystemExit"),
        ("build = nn.ReLU()", 0, "already built"),
        (BUFFERED.format("torch.rand(2)"), 1, "second call for table"),
    ],
)
def test_bad_factory_is_refused(body, weights, message, tmp_path):
    with pytest.raises(ModelError, match=f"model.factory: .*{message}"):
        from_source(tmp_path, body, [conv()] * weights)


def test_seeded_factory_needs_no_weights_and_leaves_random_state(tmp_path):
    body = """
import random, numpy
def build(seed):
    torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
    return nn.Conv2d(1, 1, 3)
"""

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = state()
    (member,) = from_source(tmp_path, body, seed=5).members
    assert state() == before
    assert torch.equal(member(X), conv(5)(X))


def test_digest_follows_contents_not_paths(tmp_path):
    def digest(name, neighbour="SIZE = 3", seed=0, fill=1, comment=""):
        (tmp_path / name).mkdir()
        (tmp_path / name / "neighbour.py").write_text(neighbour)
        body = "import neighbour" + comment + BUFFERED.format("torch.tensor(fill)")
        body = body.replace("build()", "build(fill)")
        return from_source(tmp_path / name, body, [conv(seed)], fill=fill).digest

    original = digest("a")
    assert digest("moved") == original
    others = digest("b", "SIZE = 5"), digest("c", seed=1), digest("d", fill=2)
    assert len({original, *others, digest("e", comment="  # edited")}) == 5


def test_digests_are_the_same_in_another_process_which_imports_little(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "w.pt")
    script = f"""
from blockpredict.config import ModelConfig
from blockpredict.models.loaders import load_model
from blockpredict.models.loaders.in_memory import wrap_module
from tests.models.loaders import nets
import logging, torch
factory = nets.__file__ + ":UNet"
digests = [load_model(ModelConfig(factory=factory, weights={str(tmp_path / "w.pt")!r})).digest]
net = nets.trained()
net.extras = [set("abcdef"), lambda x: x in {{"u", "v"}}, object(), logging.getLogger("net")]
net.register_forward_hook(lambda module, inputs, result: result)
digests.append(wrap_module(net).digest)
"""
    report = """
import sys
print(*digests, *{"torch._dynamo", "sympy", "onnx", "bioimageio"} & set(sys.modules))
"""
    here = {"__name__": "__main__"}
    exec(script, here)
    there = subprocess.check_output(
        [sys.executable, "-c", script + report],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        text=True,
    )
    assert there.split() == here["digests"]


def test_wrapping_leaves_the_original_alone():
    original = trained().double().train().requires_grad_()
    (member,) = wrap_module(original).members
    assert torch.equal(member(X), trained()(X))
    assert original.training
    assert original.head.weight.dtype == torch.float64
    original.head.weight.data.zero_()
    assert torch.equal(member(X), trained()(X))


def scripted(net):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(net)


def weight_normed(net):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(net.requires_grad_())


@pytest.mark.parametrize("wrap", [scripted, weight_normed, nn.DataParallel])
def test_wrapping_what_trainers_make_of_a_module(wrap):
    model = wrap_module(wrap(conv()))
    torch.testing.assert_close(model.members[0](X), conv()(X))
    assert model.digest == wrap_module(wrap(conv())).digest != wrap_module(wrap(conv(1))).digest


def test_digest_of_a_module_covers_what_changes_its_result():
    def with_function(function):
        net = conv()
        net.function = function
        return net

    def typed_in(expression):
        names = {"nn": nn, "__name__": "notebook"}
        exec(f"class Net(nn.Module):\n def forward(self, x): return {expression}", names)
        return names["Net"]()

    def times(factor):
        return lambda x: x * factor

    def variants():
        return [
            conv(),
            conv(seed=1),
            conv(dilation=2),
            nn.Sequential(conv(), nn.ReLU()),
            nn.Sequential(conv(), nn.Tanh()),
            nn.Sequential(nn.ReLU(), conv()),
            *map(with_function, [torch.sin, torch.cos, times(2), times(3), np.ones(2), X]),
            typed_in("x + 1"),
            typed_in("x + 2"),
            scripted(conv()),
            scripted(conv(dilation=2)),
        ]

    digests = [wrap_module(net).digest for net in variants()]
    assert len(set(digests)) == len(digests)
    assert digests == [wrap_module(net).digest for net in variants()]


def test_module_that_cannot_be_wrapped_is_refused():
    locked = nets.UNet()
    locked.lock = threading.Lock()
    for module, message in [(locked, "copied"), (nn.LazyConv2d(1, 3), "lazy"), (len, "Give a")]:
        with pytest.raises(ModelError, match=message):
            wrap_module(module)
