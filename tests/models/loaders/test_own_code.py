import sys
import types

import pytest
import torch

from blockpredict.config import ModelConfig
from blockpredict.config.own_modules import OwnModules
from blockpredict.models.loaders import load_model
from blockpredict.volumes.array_like import from_factory

EDIT = "import os, sys; sys.path.{}os.path.join(os.path.dirname(__file__), 'src'))"
# What is at the top of the factory's file, and what is in the function that needs `unet`.
HABITS = {
    "namespace package": ("from src import unet", "pass"),
    "sys.path": (EDIT.format("insert(0, ") + "; import unet", "pass"),
    "end of sys.path": (EDIT.format("append(") + "; import unet", "pass"),
    "import_module": ("import importlib; unet = importlib.import_module('src.unet')", "pass"),
    "late": ("", "from src import unet"),
    "late, after sys.path": (EDIT.format("insert(0, "), "import unet"),
    "late, relative": ("from src import late", "unet = late.get()"),
    "late sys.path": ("", EDIT.format("append(") + "; import unet"),
}
FACTORY = """
import numpy, torch
{}
def gain():
    {}
    return unet.GAIN
class Net(torch.nn.Module):
    def forward(self, x):
        return x * gain()
class Array:
    shape, dtype = (1, 1), "f4"
    def __getitem__(self, key):
        return numpy.full((1, 1), gain(), "f4")
"""


def setup_in(folder, habit, gain):
    (folder / "src").mkdir(parents=True, exist_ok=True)
    (folder / "src/unet.py").write_text(f"GAIN = {gain}")
    (folder / "src/late.py").write_text("def get():\n    from . import unet\n    return unet")
    (folder / "model.py").write_text(FACTORY.format(*HABITS[habit]))
    return folder / "model.py"


def load(file, **args):
    return load_model(ModelConfig(factory=f"{file}:Net", args=args, workdir=file.parent))


@pytest.mark.parametrize("habit", HABITS)
def test_each_setup_runs_its_own_code(tmp_path, habit):
    path = list(sys.path)
    files = [setup_in(tmp_path / str(gain), habit, gain) for gain in (1, 2)]
    nets = [load(file).members[0] for file in files]
    arrays = [from_factory(f"{file}:Array", {}, "input") for file in files]
    assert [net(torch.ones(1)).item() for net in nets * 2] == [1, 2, 1, 2]
    assert [array.read((slice(0, 1),) * 2).item() for array in arrays * 2] == [1, 2, 1, 2]
    assert sys.path == path
    assert not {"src", "unet"} & set(sys.modules)


@pytest.mark.parametrize("habit", HABITS)
def test_an_edit_of_imported_code_is_another_model(tmp_path, habit):
    first, same, edited = (load(setup_in(tmp_path, habit, gain)) for gain in (1, 1, 2))
    assert same.digest == first.digest != edited.digest
    assert {tmp_path / "model.py", tmp_path / "src/unet.py"} <= first.files


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("habit", ["sys.path", "late"])
def test_compiled_setups_run_their_own_code(tmp_path, habit):
    for gain in (1, 2):
        file = setup_in(tmp_path / str(gain), habit, gain)
        (file.parent / "src/unet.py").write_text(f"GAIN = {gain}\ndef get():\n    return GAIN")
        file.write_text(file.read_text().replace("unet.GAIN", "unet.get()"))
        net = load(file).members[0]
        OwnModules.give_unique_names()
        assert torch.compile(net, backend="eager")(torch.ones(1)).item() == gain


def test_the_callers_module_of_the_same_name_is_not_used(tmp_path, monkeypatch):
    theirs = types.ModuleType("unet")
    theirs.__file__, theirs.GAIN = "/elsewhere/unet.py", 7
    monkeypatch.setitem(sys.modules, "unet", theirs)
    assert load(setup_in(tmp_path, "sys.path", 2)).members[0](torch.ones(1)).item() == 2
    assert sys.modules["unet"] is theirs


def net_that(tmp_path, statement):
    text = f"import os, torch\ndef Net(a):\n    {statement}\n    return torch.nn.ReLU()"
    (tmp_path / "model.py").write_text(text)
    (tmp_path / "in").mkdir()
    return tmp_path / "model.py"


@pytest.mark.parametrize(
    ("argument", "statement", "name"),
    [
        ("in/slope", "open(a).close()", "slope"),
        ({"b": ["in/slope"]}, "open(a['b'][0]).close()", "slope"),
        ("in", "open(a + '/slope').close()", "slope"),
        ("in/net", "open(a + '.txt').close()", "net.txt"),
        ("in/net.json", "pass", "net.json"),
        ("in", "pass", "net.json"),
    ],
)
def test_a_settings_file_is_part_of_the_model(tmp_path, argument, statement, name):
    file, models = net_that(tmp_path, statement), []
    for text in "112":
        (tmp_path / "in" / name).write_text(text)
        models.append(load(file, a=argument))
    assert models[0].digest == models[1].digest != models[2].digest
    assert tmp_path / "in" / name in models[0].files


@pytest.mark.parametrize(
    ("argument", "statement", "name"),
    [
        ("in/passes", "pass", "passes"),
        ("in", "pass", "passes"),
        ("in/log.json", "pass", "log.json"),
        ("in/calls.json", "open(a, 'a').close(); open(a).close()", "calls.json"),
        ("in", "open(a + '/c', 'r' if os.path.exists(a + '/c') else 'w').close()", "other"),
    ],
)
def test_what_the_model_writes_is_not(tmp_path, argument, statement, name):
    file = net_that(tmp_path, statement)
    before = load(file, a=argument)
    (tmp_path / "in" / name).write_text("a line")
    after = load(file, a=argument)
    assert (after.digest, after.files) == (before.digest, before.files)
