"""A time-lapse: each time point gets the labels that a job of its own would give it."""

import shutil

import numpy as np
import pytest
import tifffile
import zarr

from blockpredict.tasks.segment.stages import Merger
from tests.jobs import write_volume
from tests.tasks.segment import reference
from tests.tasks.segment.segmenting import (
    BACKWARD,
    PLACEMENT,
    as_segment_job,
    blobs,
    expected,
    rows_of,
    run,
)

SHAPE = (6, 30, 40)  # 6 blocks
METHODS = {
    "components": (1, {"threshold": 0.7}),
    "agglomerate": (3, {"threshold": 0.6, "neighborhood": BACKWARD}),
    "seeded": (2, {"threshold": 0.5, "seed_below": 0.3, "steps": 5}),
}


def series(job, method="components"):
    channels, settings = METHODS[method]
    as_segment_job(job, job.raw, method=method, **settings)
    store(job, np.stack([blobs(SHAPE, time, channels=channels) for time in range(3)]))
    job.settings["input"]["time"] = "all"
    return job


def store(job, values):
    job.raw = values
    write_volume(job.input, values, (1, 1, 6, 16, 16), axes=list("tczyx"), **PLACEMENT)


def wanted(job, inside=None, times=(0, 1, 2)):
    values = job.raw if job.raw.shape[1] > 1 else job.raw[:, 0]
    return np.stack([expected(values[t], inside, **job.settings["segment"]) for t in times])


def edit(job, time):
    job.raw[time, :, 2, 4:8, 4:8] = zarr.open_array(job.input)[time, :, 2, 4:8, 4:8] = 255


@pytest.mark.parametrize("method", METHODS)
def test_a_list_with_a_mask_levels_and_a_table(job, method):
    series(job, method).settings["input"]["time"] = [2, 0]
    inside = blobs(SHAPE, 9, blur=3) > 90
    inside[..., 32:] = False
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside.astype("u1"), **PLACEMENT)
    job.settings["output"] |= {"layout": "ome", "levels": 2, "table": "objects.csv"}
    run(job)
    labels = wanted(job, inside, (2, 0))
    np.testing.assert_array_equal(job.stored(job.output / "s0"), labels)
    groups = labels.reshape(2, 6, 15, 2, 20, 2).transpose(0, 1, 2, 4, 3, 5).reshape(-1, 4)
    most = (groups[:, :, None] == groups[:, None]).sum(2).max(1)
    coarse = job.stored(job.output / "s1").reshape(-1, 1)
    np.testing.assert_array_equal((groups == coarse).sum(1), most)
    rows = rows_of(job.folder / "objects.csv")
    assert [(int(row["t"]), int(row["id"]), int(row["voxels"])) for row in rows] == [
        (time, label, voxels)
        for time, each in enumerate(labels)
        for label, voxels in enumerate(np.bincount(each.ravel().astype(int))[1:], 1)
    ]
    assert job.cli("verify", "--all").code == 0


def test_a_tiff_with_an_empty_time_point(job):
    series(job).raw[1] = 0
    store(job, job.raw)
    job.settings["output"] = {"path": "objects.tif"}
    assert "has no objects at t 1" in run(job).text
    labels = tifffile.imread(job.folder / "objects.tif")
    assert labels.dtype == np.uint32
    np.testing.assert_array_equal(labels, wanted(job))


@pytest.mark.slow
def test_on_workers(job):
    series(job, "seeded").settings["workers"]["count"] = 2
    job.run(serial=False)
    np.testing.assert_array_equal(job.stored(), wanted(job))


def test_each_has_its_own_statistics_and_an_edit_redoes_only_its_own(job):
    def by_own_zscore():
        scores = ((each - each.mean()) / each.std() for each in job.raw[:, 0])
        return np.stack([reference.components(each, 0.7) for each in scores])

    store(series(job), job.raw // np.array([1, 2, 4], np.uint8).reshape(3, 1, 1, 1, 1))
    job.settings["input"]["normalize"] = "zscore"
    run(job)
    np.testing.assert_array_equal(job.stored(), by_own_zscore())
    edit(job, 2)
    assert job.run(redo=["changed"]).computed == 6 + 1 + 6
    np.testing.assert_array_equal(job.stored(), by_own_zscore())
    assert len(list(job.run_folder.glob("pieces/*"))) == 3
    assert job.cli("verify", "--all", "--sample", 18).code == 0


@pytest.mark.parametrize(
    ("method", "deletes_fragments", "blocks"),
    [
        ("agglomerate", False, 1 + 1 + 6),
        ("seeded", False, 1 + 1 + 6 + 1 + 6),
        ("components", True, 6 + 1 + 6),
    ],
)
def test_an_edit_redoes_one_time_point_and_the_table(job, method, deletes_fragments, blocks):
    series(job, method).settings["output"]["table"] = "objects.csv"
    run(job)
    if deletes_fragments:
        shutil.rmtree(job.run_folder / "pieces")
    before = job.stored()
    edit(job, 1)
    assert "(t 1, " in job.cli("run", "--serial").err
    assert job.run(redo=["changed"]).computed == blocks + 6 + 1
    np.testing.assert_array_equal(job.stored(), wanted(job))
    assert (job.stored() != before).any()
    assert len(rows_of(job.folder / "objects.csv")) == job.stored().max((1, 2, 3)).sum()


def test_a_resume_makes_only_the_merge_that_failed_and_what_was_lost(job, monkeypatch):
    write = Merger.write
    with monkeypatch.context() as patch:
        patch.setattr(Merger, "write", lambda self, t, made: write(self, t, made) if t else 1 / 0)
        assert "the merge of all fragments at t 0" in series(job).cli("run", "--serial").err
    next(job.run_folder.glob("pieces/*-t2/0/3.zip")).unlink()
    assert job.run().computed == 1 + 2 + 18
    np.testing.assert_array_equal(job.stored(), wanted(job))


def test_another_threshold_reuses_the_fragments_of_the_time_points_in_common(job, cuts):
    series(job, "agglomerate").settings["input"]["time"] = [2, 1]
    run(job)
    assert len(cuts) == 12
    job.settings["input"]["time"] = "all"
    job.settings["segment"] |= {"threshold": 0.5, "reuse": str(job.output)}
    job.settings["output"]["path"] = other = str(job.folder / "other.zarr")
    run(job)
    assert len(cuts) == 18
    np.testing.assert_array_equal(job.stored(other), wanted(job))


def test_values_that_only_a_later_time_point_has_are_refused_beforehand(job):
    classes = (series(job).raw > 200).astype(np.uint8)
    classes[0] = 0
    store(job, classes)
    assert "The input holds classes" in job.cli("plan").err
