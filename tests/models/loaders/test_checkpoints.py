import argparse
import collections
import enum
import functools
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

from blockpredict.config import ModelConfig
from blockpredict.errors import ModelError
from blockpredict.models.loaders import load_model
from blockpredict.models.loaders.pytorch.weights import load_weights
from tests.models.loaders import nets
from tests.models.loaders.exports import save_torchscript
from tests.models.loaders.nets import noise, trained

pytestmark = pytest.mark.filterwarnings("error")

NET = trained()
STATE = NET.state_dict()
X = noise(1, 1, 8, 8)


class AttributeDict(dict):
    """As Lightning stores hyper-parameters."""


class Stage(enum.Enum):
    """An enum of the kind that trainers store beside the weights."""

    FIT = 1


class Tagged(torch.Tensor):
    """A tensor subclass."""


class Touch:
    """An object that creates a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def load(*weights):
    return load_model(ModelConfig(factory=f"{nets.__file__}:UNet", weights=weights))


def renamed(rename, state=STATE):
    return {rename(name): value for name, value in state.items()}


def prefixed(prefix, state=STATE):
    return renamed(lambda name: prefix + name, state)


def optimizer_state():
    net = nets.UNet()
    optimizer = torch.optim.Adam(net.parameters())
    net(X).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


CLUTTER = {
    "loss": np.float32(0.5),
    "history": np.arange(3),
    "args": argparse.Namespace(lr=0.1, folder=Path("runs")),
    "hyper_parameters": AttributeDict(net=functools.partial(nn.Conv2d, 1), stage=Stage.FIT),
    "others": [collections.defaultdict(list, a=[1]), collections.deque([1, 2]), {1}, b"x"],
    "rng": torch.get_rng_state(),
    "labels": torch.zeros(2, dtype=torch.uint16),
}
CHECKPOINTS = {
    "bare": STATE,
    "gunpowder": {"model_state_dict": STATE, "optimizer_state_dict": optimizer_state()},
    "dacapo": {"model": STATE, "optimizer": optimizer_state()},
    "lightning": {"state_dict": prefixed("model."), **CLUTTER},
    "settings under model": {"model": {"depth": 2}, "state_dict": STATE},
    "nested": {"model": {"state_dict": STATE}},
    "dict subclass": AttributeDict(model=STATE),
    "parallel": prefixed("module."),
    "compiled": prefixed("_orig_mod."),
    "all wrappers": prefixed("model._orig_mod.module."),
    "compiled child": renamed(lambda name: name.replace("down.", "down._orig_mod.")),
    "parameters": NET.state_dict(keep_vars=True),
    "double": {name: value.double() for name, value in STATE.items()},
    "tensor subclass": {name: value.as_subclass(Tagged) for name, value in STATE.items()},
    "no batch counter": {name: value for name, value in STATE.items() if "batches" not in name},
}
SAVE_OPTIONS = {
    "zip": {},
    "legacy": {"_use_new_zipfile_serialization": False},
    "protocol 5": {"pickle_protocol": 5},
}


@pytest.mark.parametrize("options", SAVE_OPTIONS)
@pytest.mark.parametrize("layout", CHECKPOINTS)
def test_checkpoint_gives_the_trained_net(layout, options, tmp_path):
    torch.save(CHECKPOINTS[layout], tmp_path / "checkpoint", **SAVE_OPTIONS[options])
    (member,) = load(tmp_path / "checkpoint").members
    assert torch.equal(member(X), NET(X))


def test_safetensors_under_any_name(tmp_path):
    safetensors.torch.save_file(prefixed("module."), tmp_path / "weights.bin")
    assert torch.equal(load(tmp_path / "weights.bin").members[0](X), NET(X))


def test_safetensors_stores_shared_weights_once(tmp_path):
    def shared():
        return nn.Sequential(*[nn.Conv2d(1, 1, 3)] * 2)

    original, fresh = trained(shared), shared()
    safetensors.torch.save_model(original, str(tmp_path / "w"))
    load_weights(fresh, str(tmp_path / "w"), "model.weights")
    assert torch.equal(fresh(X), original(X))


def test_checkpoint_from_a_gpu(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(STATE, tmp_path / "w.pt")
    assert b"cuda:3" in (tmp_path / "w.pt").read_bytes()
    assert torch.equal(load(tmp_path / "w.pt").members[0](X), NET(X))


@pytest.mark.parametrize("prefix", ["", "model.", "module.", "module.model."])
def test_real_child_called_model_keeps_its_weights(prefix, tmp_path):
    def build():
        inner = nn.ModuleDict({"conv": nn.Conv2d(1, 1, 1)})
        return nn.ModuleDict({"model": inner, "conv": nn.Conv2d(1, 1, 1)})

    original, fresh = trained(build), build()
    torch.save(prefixed(prefix, original.state_dict()), tmp_path / "w.pt")
    load_weights(fresh, str(tmp_path / "w.pt"), "model.weights")
    assert_close(fresh.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", SAVE_OPTIONS)
def test_no_code_runs_from_the_file(options, tmp_path):
    content = {"model": STATE, "note": Touch(tmp_path / "ran")}
    torch.save(content, tmp_path / "w.pt", **SAVE_OPTIONS[options])
    allowed = torch.serialization.get_safe_globals()
    assert torch.equal(load(tmp_path / "w.pt").members[0](X), NET(X))
    assert not (tmp_path / "ran").exists()
    assert torch.serialization.get_safe_globals() == allowed


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_members_do_not_follow_a_rewritten_file(save, tmp_path):
    path = tmp_path / "w"
    save(STATE, path)
    (member,) = load(path).members
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(member(X), NET(X))


def saved(content, **options):
    return lambda path: torch.save(content, path, **options)


def written(content):
    return lambda path: path.write_bytes(content)


def truncated(save):
    def write(path):
        save(path)
        path.write_bytes(path.read_bytes()[:-100])

    return write


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "")


def changed(name, value):
    return saved(STATE | {name: value})


BAD_FILES = {
    "absent": (lambda path: None, "there is no file"),
    "folder": (Path.mkdir, "is a folder"),
    "empty": (written(b""), "is empty"),
    "git-lfs": (written(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "keras": (written(b"\x89HDF\r\n\x1a\n"), "Convert the model to ONNX"),
    "text": (written(b"hello"), "not in a known model format"),
    "other zip": (zipped, "zip archive of notes.txt"),
    "truncated": (truncated(saved(STATE)), "truncated"),
    "truncated legacy": (truncated(saved(STATE, **SAVE_OPTIONS["legacy"])), "truncated"),
    "whole module": (saved(NET), r"whole pickled module \(tests.models.loaders.nets.UNet\)"),
    "whole legacy module": (saved(NET, **SAVE_OPTIONS["legacy"]), "whole pickled module"),
}
BAD_WEIGHTS = BAD_FILES | {
    "truncated safetensors": (
        truncated(lambda path: safetensors.torch.save_file(STATE, path)),
        "truncated",
    ),
    "module under a key": (saved({"model": NET}), "whole pickled module"),
    "torchscript": (lambda path: save_torchscript(NET, X, path), "Give it as `model.file`"),
    "a list": (saved([1]), "holds a list"),
    "unknown key": (saved({"generator": STATE, "epoch": 1}), "It has: generator, epoch"),
    "missing": (
        saved(prefixed("module.", {k: v for k, v in STATE.items() if k != "head.bias"})),
        "Missing from the file: head.bias\nGive",
    ),
    "unexpected": (changed("extra.weight", X), "Unexpected in the file: extra.weight"),
    "twice": (changed("module.head.bias", X), "Unexpected in the file: module.head.bias"),
    "misshapen": (changed("head.bias", torch.ones(3)), r"head.bias \(\[3\] in the file, \[2\] in"),
    "numpy": (changed("head.bias", np.ones(2)), "holds `head.bias` as a numpy"),
    "nan": (changed("head.bias", torch.tensor([0, np.nan])), "infinite values in head.bias"),
    "inf": (changed("down.1.running_var", torch.full([4], np.inf)), "in down.1.running_var"),
}


@pytest.mark.parametrize("case", BAD_WEIGHTS)
def test_bad_weights_are_named(case, tmp_path):
    write, message = BAD_WEIGHTS[case]
    write(tmp_path / "w.pt")
    with pytest.raises(ModelError, match=message) as refusal:
        load(tmp_path / "w.pt")
    assert str(refusal.value).startswith("model.weights: ")
    assert str(tmp_path / "w.pt") in str(refusal.value)


BAD_MODEL_FILES = BAD_FILES | {"checkpoint": (saved(STATE), "Give it as `model.weights`")}


@pytest.mark.parametrize("case", BAD_MODEL_FILES)
def test_bad_model_file_is_named(case, tmp_path):
    write, message = BAD_MODEL_FILES[case]
    write(tmp_path / "m.pt")
    with pytest.raises(ModelError, match=f"(?s)model.file: .*{message}"):
        load_model(ModelConfig(file=tmp_path / "m.pt"))


def test_list_of_weights_is_an_ensemble(tmp_path):
    originals = [trained(seed=seed) for seed in (1, 2)]
    paths = [tmp_path / name for name in "ab"]
    for net, path in zip(originals, paths, strict=True):
        torch.save(net.state_dict(), path)
    model = load(*paths)
    assert_close([member(X) for member in model.members], [net(X) for net in originals])
    assert model.digest not in {load(path).digest for path in paths}
    with pytest.raises(ModelError, match=r"model\.weights\.1: there is no file"):
        load(paths[0], tmp_path / "c")
