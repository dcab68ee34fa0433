"""Agglomerations whose fragments an earlier release made, without firm edges."""

import shutil

import numpy as np
import pytest

import blockpredict
from tests.migrations.old_runs import StoredRun, read_table, read_zarr
from tests.tasks.segment.segmenting import expected as reference_labels


class Agglomeration(StoredRun):
    def __init__(self, tmp_path, name="version-2-finished-agglomeration"):
        super().__init__(tmp_path, name)
        self.cells = self.folder / "out.zarr/cells"
        self.before = self.labels()

    def labels(self):
        return read_zarr(self.cells)

    def assert_is_fresh(self, threshold=0.6):
        raw = read_zarr(self.folder / "raw.zarr/raw")
        wanted = reference_labels(raw, method="agglomerate", boundaries=True, threshold=threshold)
        assert not np.array_equal(wanted, self.before)
        np.testing.assert_array_equal(self.labels(), wanted)
        voxels = np.atleast_2d(read_table(self.folder / "cells.csv"))[:, 1]
        np.testing.assert_array_equal(voxels, np.bincount(wanted.ravel().astype(int))[1:])
        assert self.cli("verify", "--all").code == 0
        assert blockpredict.plan(self.folder / "job.yaml").complete


def test_an_unfinished_agglomeration_ends_equal_to_a_fresh_one(tmp_path):
    run = Agglomeration(tmp_path, "version-2-agglomeration")
    assert run.cli("run").code == 0
    run.assert_is_fresh()
    assert blockpredict.run(run.folder / "job.yaml", serial=True).computed == 0


@pytest.mark.parametrize("lost", [None, "**/pieces", "cells.csv", "**/*.done", "**/merge.zip"])
def test_a_finished_agglomeration_stays_as_it_is(tmp_path, lost):
    run = Agglomeration(tmp_path)
    table = (run.folder / "cells.csv").read_text().splitlines()
    assert blockpredict.plan(run.folder / "job.yaml").complete
    if lost:
        run.delete(lost)
    assert run.cli("run").code == run.cli("verify", "--all").code == 0
    np.testing.assert_array_equal(run.labels(), run.before)
    lines = (run.folder / "cells.csv").read_text().splitlines()
    assert [
        line.rsplit(",", 3 * (lost == "cells.csv"))[0] for line in lines
    ] == table  # less points


def test_a_finished_agglomeration_that_cannot_be_completed_is_left_alone(tmp_path):
    run = Agglomeration(tmp_path)
    shutil.rmtree(run.cells / ".blockpredict/pieces")
    next(run.folder.glob("**/pieces.done")).unlink()
    assert run.cli("run").code == 2
    np.testing.assert_array_equal(run.labels(), run.before)


@pytest.mark.parametrize("has_pieces", [True, False])
def test_a_repair_restores_the_old_labels_or_makes_all_anew(tmp_path, has_pieces):
    run = Agglomeration(tmp_path)
    (run.cells / "0/0/1").unlink()
    if not has_pieces:
        shutil.rmtree(run.cells / ".blockpredict/pieces")
    run.cli("verify", "--all", "--repair")
    assert run.cli("run").code == 0
    if has_pieces:
        np.testing.assert_array_equal(run.labels(), run.before)
    else:
        run.assert_is_fresh()


def test_a_redo_of_one_block_makes_all_fragments_anew(tmp_path):
    run = Agglomeration(tmp_path)
    assert run.cli("run", "--redo", "0:1,0:1,0:1").code == 0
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
    assert run.cli("run", "--overwrite").code == 0
    run.assert_is_fresh(threshold=0.5)
