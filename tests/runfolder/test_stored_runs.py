"""Half-finished runs that earlier releases left. Never regenerate one: add the next version's."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import zarr
from safetensors.torch import load_file

import blockpredict
from blockpredict.cli import invoke
from blockpredict.config import ModelConfig
from blockpredict.models.loaders import load_model
from blockpredict.volumes.reading import open_stored
from tests.reference import whole_pass
from tests.segmentation.segmenting import expected as reference_labels

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("version", [1, 2])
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


def read_zarr(path):
    return zarr.open_array(path, mode="r")[:]


def read_precomputed(path):
    return open_stored(str(path)).read((slice(None),) * 4)


def read_table(path):
    return np.genfromtxt(path, delimiter=",", skip_header=1)


CELLS = {"out.zarr/cells": read_zarr, "cells.csv": read_table}
# The blocks that each run has left, in all its stages, and how to read its results.
KINDS = {
    "version-2-components": (3, CELLS),
    "version-2-seeded": (7, {"out.zarr/cells": read_zarr}),
    "version-2-tiff": (3, {"values.ome.tif": tifffile.imread}),
    "version-2-precomputed": (5, {"values": read_precomputed}),
    "version-2-time-lapse": (3, {"out.zarr/s0": read_zarr}),
    "version-2-chain": (8, CELLS | {"out.zarr/values": read_zarr}),
    "version-2-nnunet": (2, {"out.zarr/labels": read_zarr}),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_stored_run_of_any_kind_ends_equal_to_a_fresh_one(tmp_path, name):
    left, readers = KINDS[name]
    folder = shutil.copytree(STORED / name, tmp_path / "job")
    results = shutil.ignore_patterns("out.zarr", "values*", ".blockpredict*")
    fresh = shutil.copytree(STORED / name, tmp_path / "fresh", ignore=results)
    blockpredict.run(fresh / "job.yaml", serial=True)

    result = blockpredict.run(folder / "job.yaml", serial=True)

    assert sum(job.computed for job in (result if isinstance(result, list) else [result])) == left
    for path, read in readers.items():
        np.testing.assert_allclose(read(folder / path), read(fresh / path), rtol=0, atol=1e-5)
    assert invoke(["verify", str(folder / "job.yaml"), "--all"]) == 0


class Agglomeration:
    """A copy of a stored run whose fragments were made without firm edges."""

    def __init__(self, tmp_path, name="version-2-finished-agglomeration"):
        self.folder = shutil.copytree(STORED / name, tmp_path / "job")
        self.cells = self.folder / "out.zarr/cells"
        self.before = self.labels()

    def cli(self, command, *arguments):
        serial = ["--serial"] * (command == "run")
        return invoke([command, str(self.folder / "job.yaml"), *serial, *arguments])

    def labels(self):
        return read_zarr(self.cells)

    def assert_is_fresh(self, threshold=0.6):
        raw = read_zarr(self.folder / "raw.zarr/raw")
        wanted = reference_labels(raw, method="agglomerate", boundaries=True, threshold=threshold)
        assert not np.array_equal(wanted, self.before)
        np.testing.assert_array_equal(self.labels(), wanted)
        voxels = np.atleast_2d(read_table(self.folder / "cells.csv"))[:, 1]
        np.testing.assert_array_equal(voxels, np.bincount(wanted.ravel().astype(int))[1:])
        assert self.cli("verify", "--all") == 0
        assert blockpredict.plan(self.folder / "job.yaml").complete


def test_an_unfinished_agglomeration_ends_equal_to_a_fresh_one(tmp_path):
    run = Agglomeration(tmp_path, "version-2-agglomeration")
    assert run.cli("run") == 0
    run.assert_is_fresh()
    assert blockpredict.run(run.folder / "job.yaml", serial=True).computed == 0


@pytest.mark.parametrize("lost", [None, "**/pieces", "cells.csv", "**/*.done", "**/merge.zip"])
def test_a_finished_agglomeration_stays_as_it_is(tmp_path, lost):
    run = Agglomeration(tmp_path)
    table = (run.folder / "cells.csv").read_bytes()
    assert blockpredict.plan(run.folder / "job.yaml").complete
    for path in list(run.folder.glob(lost)) if lost else ():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert run.cli("run") == run.cli("verify", "--all") == 0
    np.testing.assert_array_equal(run.labels(), run.before)
    assert (run.folder / "cells.csv").read_bytes() == table


def test_a_finished_agglomeration_that_cannot_be_completed_is_left_alone(tmp_path):
    run = Agglomeration(tmp_path)
    shutil.rmtree(run.cells / ".blockpredict/pieces")
    next(run.folder.glob("**/pieces.done")).unlink()
    assert run.cli("run") == 2
    np.testing.assert_array_equal(run.labels(), run.before)


@pytest.mark.parametrize("has_pieces", [True, False])
def test_a_repair_restores_the_old_labels_or_makes_all_anew(tmp_path, has_pieces):
    run = Agglomeration(tmp_path)
    (run.cells / "0/0/1").unlink()
    if not has_pieces:
        shutil.rmtree(run.cells / ".blockpredict/pieces")
    run.cli("verify", "--all", "--repair")
    assert run.cli("run") == 0
    if has_pieces:
        np.testing.assert_array_equal(run.labels(), run.before)
    else:
        run.assert_is_fresh()


def test_a_redo_of_one_block_makes_all_fragments_anew(tmp_path):
    run = Agglomeration(tmp_path)
    assert run.cli("run", "--redo", "0:1,0:1,0:1") == 0
    run.assert_is_fresh()


def test_old_fragments_serve_no_other_threshold(tmp_path):
    run = Agglomeration(tmp_path)
    other = run.folder / "out.zarr/other"
    settings = {"method": "agglomerate", "boundaries": True, "threshold": 0.5}
    config = {"input": run.folder / "raw.zarr/raw", "blocks": {"shape": [4, 8, 8]}}
    segment = settings | {"smooth": 0, "reuse": run.cells}  # all as in the old run
    labels = blockpredict.run(config | {"segment": segment, "output": other}, serial=True)[0]
    wanted = reference_labels(read_zarr(config["input"]), **settings, smooth=0)
    np.testing.assert_array_equal(labels.array[:], wanted)
    assert not {p.name for p in other.glob("*/pieces/*")} & {
        p.name for p in run.cells.glob("*/pieces/*")
    }
    job = run.folder / "job.yaml"
    job.write_text(job.read_text().replace("0.6", "0.5"))
    assert run.cli("run", "--overwrite") == 0
    run.assert_is_fresh(threshold=0.5)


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
