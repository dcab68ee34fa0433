"""The demo's volume, model, training script and folder."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from ruamel.yaml import YAML
from safetensors.torch import load_file

from blockpredict.config import Config
from blockpredict.errors import RefusedError
from blockpredict.tools.demo import train, write_demo
from blockpredict.tools.demo.cells import make_cells
from blockpredict.tools.demo.unet import UNet


@pytest.fixture(scope="module")
def pristine(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_demo(tmp_path_factory.mktemp("demo") / "not" / "yet" / "there").parent


@pytest.fixture
def demo(pristine: Path, tmp_path: Path) -> Path:
    return shutil.copytree(pristine, tmp_path / "demo")


def contents(folder: Path) -> dict[Path, bytes]:
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def dice(found: np.ndarray, truth: np.ndarray) -> float:
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def test_cells_follow_their_seed() -> None:
    first, again, other = (make_cells(seed, (20, 45, 33)) for seed in (5, 5, 6))
    assert first.raw.shape == first.boundaries.shape == (20, 45, 33)
    assert np.array_equal(first, again)
    assert not np.array_equal(first.boundaries, other.boundaries)


def test_weights_are_small(pristine: Path) -> None:
    assert (pristine / "unet.safetensors").stat().st_size < 1_000_000


def test_model_finds_boundaries_that_no_threshold_does(pristine: Path) -> None:
    net = runpy.run_path(str(pristine / "unet.py"))["UNet"]().eval()
    net.load_state_dict(load_file(pristine / "unet.safetensors"))
    raw = zarr.open_array(pristine / "cells.zarr/raw")[:]
    truth = zarr.open_array(pristine / "cells.zarr/boundaries")[:] > 0
    with torch.inference_mode():
        logits = net(torch.from_numpy(np.pad(raw, train.CONTEXT))[None, None] / 255)
    assert dice(logits[0, 0].numpy() > 0, truth) > 0.8
    assert max(dice(raw < level, truth) for level in range(60, 200, 10)) < 0.7


def test_training_changes_the_weights(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)  # would outlast this test
    train.main(["--steps", "2", "--output", str(tmp_path / "weights.safetensors")])
    trained = load_file(tmp_path / "weights.safetensors")
    torch.manual_seed(0)
    for name, untrained in UNet().state_dict().items():
        assert trained[name].isfinite().all()
        assert not torch.equal(trained[name], untrained), name


@pytest.mark.parametrize("name", ["cells", "scan"])
def test_a_tutorials_net_is_trained_into_a_file_like_the_shipped_one(tmp_path, monkeypatch, name):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(train, "SEEDS", (1,))
    train.main([name, "--steps", "2", "--output", str(tmp_path / "net")])
    (shipped,) = (Path(train.__file__).parent / "tutorials" / name).rglob("*.pth")
    new, old = (torch.load(path) for path in (tmp_path / "net", shipped))
    assert list(new) == list(old) and shipped.stat().st_size < 200_000


def test_config_is_valid_and_names_files_that_exist(pristine: Path) -> None:
    settings = YAML(typ="safe").load(pristine / "config.yaml")
    config = Config.model_validate(settings, context={"folder": pristine})
    assert Path(config.model.factory.removesuffix(":UNet")).is_file()
    assert Path(config.model.weights[0]).is_file()
    assert Path(config.input[0].path).is_dir()


@pytest.mark.parametrize("name", ["raw", "boundaries"])
def test_volume_is_placed_in_nanometres(pristine: Path, name: str) -> None:
    array = zarr.open_group(pristine / "cells.zarr", mode="r", zarr_format=2)[name]
    assert array.dtype == np.uint8
    assert array.attrs["voxel_size"] == array.attrs["resolution"] == [8, 8, 8]
    assert array.attrs["offset"] == [0, 0, 0]
    assert array.attrs["units"] == ["nm"] * 3


def test_an_empty_folder_is_filled_without_importing_torch(tmp_path: Path, pristine: Path) -> None:
    script = (
        "import pathlib, sys; from blockpredict.tools.demo import write_demo; "
        "write_demo(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert contents(tmp_path) == contents(pristine)


def test_second_call_keeps_every_edit(demo: Path) -> None:
    for name in ("config.yaml", "unet.py", "unet.safetensors", "notes.txt"):
        (demo / name).write_text("mine")
    zarr.open_array(demo / "cells.zarr/raw")[:48] = 0  # which removes those chunks' files
    before = contents(demo)
    assert write_demo(demo) == demo / "config.yaml"
    assert contents(demo) == before


@pytest.mark.parametrize("lost", ["config.yaml", "unet.py", "cells.zarr/raw", "cells.zarr"])
def test_second_call_fills_in_what_is_missing(demo: Path, tmp_path: Path, lost: str) -> None:
    before = contents(demo)
    (demo / lost).rename(tmp_path / "away")
    write_demo(demo)
    assert contents(demo) == before


def test_second_call_keeps_a_dangling_link(demo: Path, tmp_path: Path) -> None:
    (demo / "config.yaml").unlink()
    (demo / "config.yaml").symlink_to(tmp_path / "unmounted.yaml")
    assert write_demo(demo).is_symlink()
    assert not (tmp_path / "unmounted.yaml").exists()


@pytest.mark.parametrize("name", ["thesis.tex", "config.yaml", ".hidden"])
def test_a_strangers_folder_is_refused(tmp_path: Path, name: str) -> None:
    (tmp_path / name).write_text("mine")
    with pytest.raises(RefusedError, match=f"not a folder of this demo.*{name}"):
        write_demo(tmp_path)
    assert contents(tmp_path) == {Path(name): b"mine"}


@pytest.mark.parametrize("target", ["file", "file/below"])
def test_a_file_in_the_way_is_refused(tmp_path: Path, target: str) -> None:
    (tmp_path / "file").write_text("mine")
    with pytest.raises(RefusedError, match="Name a"):
        write_demo(tmp_path / target)
    assert contents(tmp_path) == {Path("file"): b"mine"}
