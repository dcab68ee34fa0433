"""`init` writes a config that runs, marks its guesses, and replaces nothing."""

import json
import re
from pathlib import Path

import h5py
import jsonschema
import numpy as np
import pytest
import tifffile
import torch

import blockpredict
from blockpredict.cli import invoke
from blockpredict.config.yaml_text import parse_yaml
from blockpredict.tools.init.draft import as_yaml, comment_lines
from tests.models.loaders.cellpose_files import cones, write_cone_finder
from tests.models.loaders.exports import save_torchscript
from tests.models.loaders.nnunet_folders import Folder

RAW = np.random.default_rng(0).integers(0, 256, (6, 12, 14), dtype=np.uint8)
HEADS = """\
import torch

class Heads(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(1, width, 1), torch.nn.InstanceNorm2d(width)

    def forward(self, x):
        return {"affs": self.norm(self.conv(x)).sigmoid(), "raw": x}
"""


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("raw.npy", RAW)
    conv = torch.nn.Conv3d(1, 1, 1).requires_grad_(False).eval()
    conv.weight.fill_(4), conv.bias.fill_(-2)
    save_torchscript(conv, torch.rand(1, 1, 4, 4, 4), tmp_path / "net.pt")


def init(*arguments, path="config.yaml"):
    """Return the config that is written, and the keys that it marks."""
    assert invoke(["init", *arguments, "-o", path]) == 0
    text = Path(path).read_text()
    schema = Path(path).parent / re.match(r"# yaml-language-server: \$schema=(.*)", text)[1]
    config = parse_yaml(text, path)[0]
    jsonschema.Draft7Validator(json.loads(schema.read_text())).validate(config)
    return config, set(re.findall(r"# DECIDE:(?:.*\n)+? *(?:# )?(\w+): ", text))


def run(path="config.yaml"):
    return blockpredict.run(path, serial=True)


def test_the_config_gives_the_nets_own_values():
    assert init("net.pt", "raw.npy")[1] == {"activation", "normalize", "voxel_size"}
    np.testing.assert_allclose(run()[0].array[0], RAW / 255 * 4 - 2, atol=1e-5)


def test_nothing_is_replaced(capsys):
    Path("blockpredict.schema.json").write_text("{}")
    Path("results.zarr").mkdir()
    assert init("net.pt", "raw.npy")[0]["output"]["path"] == "results-2.zarr/prediction"
    before = Path("config.yaml").read_text()
    assert invoke(["init", "net.pt", "raw.npy", "--set", "input.normalize=none"]) == 2
    assert "exists" in capsys.readouterr().err
    assert Path("config.yaml").read_text() == before
    assert Path("blockpredict.schema.json").read_text() == "{}"


def test_a_time_lapse_with_more_channels_than_the_net_takes():
    name, stack = "~a #1: {b} 'c\".tif", np.stack([np.stack([RAW * np.uint16(9)] * 3, 1)] * 2)
    metadata = {"axes": "TZCYX", "spacing": 2, "unit": "um"}
    tifffile.imwrite(name, stack, imagej=True, resolution=(2, 2), metadata=metadata)
    config, marked = init("net.pt", f"./{name}")
    assert marked == {"activation", "normalize", "time", "channels"}
    assert config["input"]["normalize"] == {"percentiles": [1, 99.8]}
    assert run()[0].array.shape == (2, 1, *RAW.shape)


def test_a_container_with_unnamed_axes_and_a_config_in_another_folder():
    with h5py.File("a.h5", "w") as file:
        file["labels"] = file["volumes/raw_mask"] = RAW
        file["volumes/raw"] = np.stack([RAW] * 2) / 255
    Path("jobs").mkdir()
    config, marked = init("net.pt", "a.h5", path="jobs/a.yaml")
    assert {"path", "axes", "channels"} < marked
    assert config["input"]["path"].endswith("a.h5/volumes/raw")
    np.testing.assert_allclose(run("jobs/a.yaml")[0].array[0], RAW / 255 * 4 - 2, atol=1e-5)


@pytest.mark.parametrize("mask", ["masks.h5", "masks.h5/a"])
def test_what_is_unclear_in_a_mask_is_not_guessed_for_the_input(mask, capsys):
    with h5py.File("masks.h5", "w") as file:
        file["a"] = file["raw_mask"] = np.ones((2, *RAW.shape), np.uint8)
    assert invoke(["init", "net.pt", "raw.npy", "--set", f"mask={mask}"]) == 2
    assert "Error: mask: " in capsys.readouterr().err


def test_a_class_that_is_not_local_and_has_two_results(capsys):
    Path("heads.py").write_text(HEADS)
    torch.save({"conv.weight": torch.ones(2, 1, 1, 1), "conv.bias": torch.ones(2)}, "best.pt")
    for arguments, advice in [
        (["best.pt"], "blockpredict init net.py:Net raw.npy --weights best.pt"),
        (["heads.py"], "heads.py:Heads"),
        (["heads.py:Heads", "--weights", "best.pt"], "--set model.args.NAME=VALUE"),
    ]:
        assert invoke(["init", *arguments, "raw.npy"]) == 2
        assert advice in capsys.readouterr().err
    assert not list(Path().glob("*.yaml")) + list(Path().glob("*.json"))
    own = ["--set", "model.args.width=2", "--set", "input.normalize=zscore"]
    config, marked = init("heads.py:Heads", "raw.npy", "--weights", "best.pt", *own)
    assert marked == {"input_shape", "select", "voxel_size"}
    assert (config["input"]["normalize"], config["output"]["select"]) == ("zscore", "affs")
    assert run()[0].array.shape == (2, *RAW.shape)


def test_an_nnunet_keeps_its_own_settings(tmp_path):
    Folder(tmp_path / "nnunet", spacing=(0.2, 0.1, 0.1))
    config, marked = init("nnunet", "raw.npy")
    assert marked == {"voxel_size"}
    assert config["input"] == {"path": "raw.npy", "voxel_size": [0.2, 0.1, 0.1]}
    assert run()[0].array.shape == RAW.shape


@pytest.mark.slow
def test_cellpose_gets_a_step_for_its_cells():
    write_cone_finder("cyto")
    image, centres = cones((40, 60))
    tifffile.imwrite("cells.tif", np.stack([image] * 2), imagej=True, metadata={"axes": "ZYX"})
    assert init("cyto", "cells.tif")[1] == {"diameter", "stitch", "voxel_size"}
    run()
    assert len(Path("results.csv").read_text().splitlines()) == 1 + len(centres)


@pytest.mark.parametrize("text", ["1e3", "null", "a: b", "a #b", "{a}", "é\x85\n", "4:00", "*.tif"])
def test_text_stays_text(text):
    lines = [*comment_lines(f"{text}\nstray: 1"), f"key: {as_yaml([text])}"]
    assert parse_yaml("\n".join(lines), "")[0] == {"key": [text]}
