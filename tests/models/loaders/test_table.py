"""A new kind of model file is one file, and one line in `tables.LOADERS`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import blockpredict
from blockpredict import tables
from blockpredict.errors import ConfigError
from tests.models.loaders.toy_loader import Centring

WINDOW = [8, 16, 16]


@pytest.fixture
def toy(job, monkeypatch):
    monkeypatch.setitem(tables.LOADERS, "toy", "tests.models.loaders.toy_loader:LOADER")
    recipe = {"mean": 100, "std": 20, "window": WINDOW, "overlap": 0.5}
    (job.folder / "net.toy").write_text(json.dumps(recipe))
    job.settings["model"] = {"file": "net.toy"}
    return job


def assert_blended(job, values, overlap):
    from monai.inferers import sliding_window_inference

    x = torch.tensor(values, dtype=torch.float32)[None, None]
    expected = sliding_window_inference(x, WINDOW, 1, Centring(), overlap, mode="gaussian")
    np.testing.assert_allclose(job.stored(), expected[0], rtol=0, atol=1e-4)


def test_a_new_loader_brings_its_normalisation_and_windows(toy):
    toy.run()
    assert_blended(toy, (toy.raw - 100.0) / 20, 0.5)
    assert blockpredict.plan(toy.config).complete


def test_the_config_overrides_its_recipe(toy):
    toy.settings["model"]["overlap"] = 0.25
    toy.settings["input"]["normalize"] = {"mean": 0, "std": 50}
    toy.run()
    assert_blended(toy, toy.raw / 50, 0.25)


def test_only_the_ability_that_it_lacks_is_refused(toy):
    toy.settings["model"]["compile"] = True
    assert not blockpredict.plan(toy.config).complete
    toy.settings["model"]["precision"] = "bfloat16"
    with pytest.raises(ConfigError, match="can't cast this model"):
        blockpredict.plan(toy.config)


def test_asking_every_loader_imports_no_slow_library():
    script = """
import sys
from blockpredict.models.loaders.model_file import all_loaders
assert all_loaders() and not {"torch", "onnx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
