"""Half-finished runs that earlier releases left. Never regenerate one: add the next version's."""

import io
import shutil
import zipfile

import numpy as np
import pytest
import torch
import zarr
from safetensors.torch import load_file

import blockpredict
from blockpredict.cli import invoke
from blockpredict.config import ModelConfig
from blockpredict.models.loaders import load_model
from tests.migrations.old_runs import STORED, StoredRun
from tests.reference import whole_pass


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_resumes_where_it_stopped(tmp_path, version):
    folder = shutil.copytree(STORED / f"version-{version}", tmp_path / "job")

    result = blockpredict.run(folder / "job.yaml", serial=True)

    assert result.computed == 3  # the last block, and both of the lower level
    net, raw = torch.nn.Conv3d(1, 2, 3), zarr.open_array(folder / "raw.zarr/raw")[:]
    net.load_state_dict(load_file(folder / "weights.safetensors"))
    expected = whole_pass(
        lambda x: net(x).sigmoid(),
        raw,
        (1, 1, 1),
        (1, 1, 1),
        normalize=lambda x: (x - raw.mean()) / raw.std(),
    )
    expected[..., :8] = 0
    np.testing.assert_allclose(result[1].array[:], expected, rtol=0, atol=1e-5)
    assert np.abs(result[0].array[:] - 255 * expected).max() < 0.51
    assert invoke(["verify", str(folder / "job.yaml"), "--all"]) == 0


# The blocks that each run has left, in all its stages. A table has since gained 4 to measure.
LEFT = {
    "version-2-components": 3 + 4,
    "version-2-seeded": 7,
    "version-2-tiff": 3,
    "version-2-precomputed": 5,
    "version-2-time-lapse": 3,
    "version-2-chain": 8 + 4,
    "version-2-nnunet": 2,
    "version-3-agglomeration": 4 + 4,
    "version-3-seeded": 8,
    "version-3-tiff": 3,
    "version-3-precomputed": 10,
    "version-3-time-lapse": 1,
    "version-3-chain": 8 + 4,
    "version-3-nnunet": 1,
    "version-3-calibrated": 2,
}


@pytest.mark.parametrize("name", LEFT)
def test_a_stored_run_of_any_kind_ends_equal_to_a_fresh_one(tmp_path, name):
    run = StoredRun(tmp_path, name)
    assert run.run() == LEFT[name]
    run.assert_equals_a_fresh_run()
    assert run.run() == 0


def test_a_stored_run_of_a_bioimageio_package_resumes(tmp_path):
    folder = shutil.copytree(STORED / "version-1-bioimageio", tmp_path / "job")

    result = blockpredict.run(folder / "job.yaml")

    assert result.computed == 2
    net, raw = torch.nn.Conv3d(1, 2, 3), zarr.open_array(folder / "raw.zarr/raw")[:]
    with zipfile.ZipFile(folder / "package.zip") as package:
        net.load_state_dict(torch.load(io.BytesIO(package.read("weights.pt"))))
    expected = whole_pass(
        lambda x: net(x).sigmoid(),
        raw,
        (1, 1, 1),
        (1, 1, 1),
        normalize=lambda x: (x - raw.mean()) / raw.std(),
    )
    np.testing.assert_allclose(result[0].array[:], expected, rtol=0, atol=1e-5)


def test_the_digest_of_a_package_depends_on_the_package_alone():
    """Plans store this value, so no edit of blockpredict may change it."""
    model = load_model(ModelConfig(file=STORED / "version-1-bioimageio/package.zip"))
    assert model.digest == "1171fc135228a40d8aa5ad14006359c8"
