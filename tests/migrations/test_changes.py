"""Edits and losses under the blocks of an old run, which have no hashes of their own."""

import json

import numpy as np
import pytest
from funlib.geometry import Roi

from blockpredict.config import VolumeConfig
from blockpredict.errors import RefusedError, ResumeError
from blockpredict.jobs.migrations.samples import Sample
from blockpredict.volumes.opening import open_volume
from tests.jobs import files_in
from tests.migrations.old_runs import StoredRun


@pytest.mark.parametrize(
    "name, array, place",
    [
        ("version-1", "raw.zarr/raw", (1, 2, 12)),
        ("version-2-tiff", "raw.zarr/raw", (1, 2, 3)),
        ("version-2-components", "raw.zarr/raw", (1, 2, 3)),
        ("version-2-chain", "raw.zarr/raw", (1, 2, 3)),
        ("version-2-time-lapse", "raw.zarr/s0", (1, ..., 2, 3)),
        ("version-1", "raw.zarr/mask", (1, 2, 12)),
        ("version-2", "raw.zarr/mask", (1, 2, 12)),
    ],
)
def test_an_edit_is_refused_until_it_is_redone(tmp_path, name, array, place):
    run = StoredRun(tmp_path, name)
    run.edit(array, place, 0)
    before = files_in(run.folder / "out.zarr")
    word = "mask" if array.endswith("mask") else "changed"
    with pytest.raises(RefusedError, match=rf"(?s)changed.*--redo {word}"):
        run.run()
    assert files_in(run.folder / "out.zarr") == before
    assert run.cli("run", "--redo", word).code == 0
    run.assert_equals_a_fresh_run()


def test_a_changed_mask_costs_only_its_blocks_and_keeps_the_statistics(tmp_path):
    run = StoredRun(tmp_path, "version-2")
    file = run.folder / "out.zarr/image/.blockpredict/plan.json"
    plan = json.loads(file.read_text())
    plan["inputs"][0]["normalization"]["shift"][0] += 1e-9  # as if from another sample
    file.write_text(json.dumps(plan))
    run.edit("raw.zarr/mask", (1, 2, 12), 0)
    assert run.run(redo=["mask"]) == 3 + 1
    run.assert_equals_a_fresh_run()


def test_a_region_that_is_named_costs_only_its_blocks(tmp_path):
    run = StoredRun(tmp_path, "version-2-tiff")
    run.edit("raw.zarr/raw", (1, 2, 3), 0)
    assert run.run(redo=["1:2,2:3,3:4"]) == 3 + 1
    run.assert_equals_a_fresh_run()


@pytest.mark.parametrize("marks", ["kept", "lost"])
def test_a_finished_run_is_complete_as_a_copy_and_stale_after_an_edit(tmp_path, marks):
    run = StoredRun(tmp_path, "version-2-finished-agglomeration")
    assert json.loads(run.cli("status", "--json").out)["complete"]
    run.edit("raw.zarr/raw", (1, 2, 3), 0)
    if marks == "lost":
        run.delete("**/*.done")
    assert not json.loads(run.cli("status", "--json").out)["complete"]
    with pytest.raises(ResumeError, match="have changed"):
        run.run()


def test_after_one_run_an_edit_costs_only_its_blocks(tmp_path):
    run = StoredRun(tmp_path, "version-2-tiff")
    run.run()
    run.edit("raw.zarr/raw", (1, 2, 3), 0)
    assert run.run(redo=["changed"]) == 1 + 1  # and the TIFF
    run.assert_equals_a_fresh_run()


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize("name", ["version-1", "version-2"])
def test_a_lost_chunk_is_made_again(tmp_path, name, is_upgraded):
    run = StoredRun(tmp_path, name)
    if is_upgraded:
        run.run()
    run.delete("out.zarr/values/0/0/0/1")
    assert run.run() == (2 if is_upgraded else 3 + 1)
    run.assert_equals_a_fresh_run()


def test_a_later_job_refuses_an_old_output_that_has_lost_a_chunk(tmp_path):
    run = StoredRun(tmp_path, "version-2-chain")
    run.delete("out.zarr/values/0/0/0/1")
    run.config.write_text(
        "{segment: {method: components}, input: {path: out.zarr/values, channels: [0]}, "
        "output: other.zarr/cells}"
    )
    with pytest.raises(RefusedError, match="has lost chunks"):
        run.run()


@pytest.mark.parametrize(
    "name, chunks",
    [("version-1", "out.zarr/values/0/0/0"), ("version-2-precomputed", "values/s0")],
)
def test_an_altered_chunk_is_found_by_its_slab_and_repaired(tmp_path, name, chunks):
    run = StoredRun(tmp_path, name)
    first, second = sorted(f for f in (run.folder / chunks).iterdir() if f.name != "0")[:2]
    first.write_bytes(second.read_bytes())
    assert "deleted or altered" in run.cli("verify", "--all").text
    run.cli("verify", "--all", "--repair")
    run.run()
    run.assert_equals_a_fresh_run()


@pytest.mark.parametrize("name, marks", [("version-1", "**/run-*/s0"), ("version-2", "**/*.done")])
def test_lost_marks_come_back_from_the_checksums_of_slabs(tmp_path, name, marks):
    run = StoredRun(tmp_path, name)
    run.delete(marks)
    assert run.run() == 3
    run.assert_equals_a_fresh_run()


def test_the_samples_of_a_large_volume_are_those_of_version_2(tmp_path):
    """The hashes are from the release itself. No frozen run is large enough to be sampled."""
    voxels = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (300, 512, 512))
    voxels[:, ::7, ::5] = np.arange(300)[:, None, None]
    voxels.flush()
    whole = ["0ad64125f2cc896eae1387dbc17e8430", *[None] * 62, "75e65415159022ecb0a533baf884c36f"]
    part, box = ["d8c4761b29a502417088ff8fdc759ddb"], ((101, 200, 300), (2, 8, 8))
    sample = Sample(whole=whole, part=part, part_box=box)
    config = VolumeConfig(path=str(tmp_path / "a.npy"))
    with open_volume(config, "input") as volume:
        assert not list(sample.edits(volume))
    voxels += 1
    voxels.flush()
    with open_volume(config, "input") as volume:
        first, last, of_roi = sample.edits(volume)
    assert not first.intersects(last) and of_roi == Roi(*box)
