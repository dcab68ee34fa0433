"""A method, a merge in rounds and an optional stage are each one file and one line in a table."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import zarr
from scipy import ndimage

from blockpredict import tables
from tests.jobs import write_volume
from tests.tasks.segment.segmenting import PLACEMENT, as_segment_job, blobs, expected, run

ROWS = [
    ("METHODS", "mutex", "tests.tasks.segment.toy_mutex:Mutex"),
    ("METHODS", "rounds", "tests.tasks.segment.toy_rounds:Rounds"),
    ("EXTRA_STAGES", "mesh", "tests.tasks.segment.toy_mesh:Mesh"),
]
# For the real command and its workers: the rows, and a kill once a block of $KILL_IN is stored.
SITE = f"""
import os
from blockpredict import tables
from blockpredict.worker.open_stages import OpenStage

for table, key, row in {ROWS}:
    getattr(tables, table)[key] = row
add_to_record = OpenStage.add_to_record

def add_or_die(self, index, *more):
    if os.environ.get("KILL_IN") == f"{{self.stage.name}} {{index}}":
        os.kill(os.getpid(), 9)
    add_to_record(self, index, *more)

OpenStage.add_to_record = add_or_die
"""


@pytest.fixture(autouse=True)
def toys(monkeypatch, tmp_path):
    for table, key, row in ROWS:
        monkeypatch.setitem(getattr(tables, table), key, row)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(SITE)
    root = Path(__file__).parents[3]
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{root}", prepend=os.pathsep)


@pytest.fixture
def mutex_job(job):
    job.settings["blocks"]["shape"] = [2, 3, 4]
    return as_segment_job(job, blobs((4, 6, 7), channels=4), method="mutex", far=[1, 1, 2])


@pytest.fixture
def rounds_job(job):
    job.settings["blocks"]["shape"] = [6, 10, 8]
    return as_segment_job(job, blobs((12, 30, 40)), method="rounds", threshold=0.7, min_size=3)


def run_until_killed(job, stage, index):
    process = job.start("run", "--serial", env=os.environ | {"KILL_IN": f"{stage} {index}"})
    assert process.wait(600) == -signal.SIGKILL, process.log.read_text()


def done(job):
    return {stage["name"]: (stage["done"], stage["total"]) for stage in job.status()["stages"]}


def assert_verifies(job):
    reply = job.cli("verify", "--all")
    assert reply.code == 0, reply.text


def mutex_watershed(affinities, far):
    shape = affinities.shape[1:]
    edges = [
        (-int(affinities[channel][end]), channel, start, end)
        for channel, offset in enumerate([(1, 0, 0), (0, 1, 0), (0, 0, 1), far])
        for start in np.ndindex(shape)
        if all(np.less(end := tuple(np.add(start, offset)), shape))
    ]
    labels, apart = np.arange(np.prod(shape)).reshape(shape), []
    for _, channel, start, end in sorted(edges):
        pair = {labels[start], labels[end]}
        if channel == 3:
            apart.append((start, end))
        elif not any({labels[a], labels[b]} == pair for a, b in apart):
            labels[labels == max(pair)] = min(pair)
    return np.unique(labels, return_inverse=True)[1].reshape(shape) + 1


def assert_components(job, inside=None):
    wanted = expected(job.raw, inside, **job.settings["segment"] | {"method": "components"})
    np.testing.assert_array_equal(job.stored(), wanted)


def assert_mesh(job):
    labels, lines = job.stored(), []
    for label in range(1, int(labels.max()) + 1):
        surface = (labels == label) & ~ndimage.binary_erosion(labels == label)
        lines += [f"o {label}", *(f"v {x} {y} {z}" for z, y, x in np.argwhere(surface))]
    assert labels.max() > 3
    assert (job.folder / "objects.obj").read_text().splitlines() == lines


def test_a_method_is_killed_resumes_and_follows_an_edit_in_its_context(mutex_job):
    job = mutex_job
    run_until_killed(job, "pieces", 5)
    assert done(job)["pieces"][0] < 8
    run(job)
    before = mutex_watershed(job.raw, (1, 1, 2))
    assert 3 < before.max() < before.size / 3
    np.testing.assert_array_equal(job.stored(), before)
    assert_verifies(job)
    job.raw[:3, 2, 3:, 4:] = zarr.open_array(job.input)[:3, 2, 3:, 4:] = 0
    run(job, "--redo", "changed")
    np.testing.assert_array_equal(job.stored(), mutex_watershed(job.raw, (1, 1, 2)))
    assert (job.stored() != before).any()
    assert "segment.far was" in job.cli("run", "--set", "segment.far=[1, 1, 1]").err


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("segment.method=mutx", "'seeded', 'mutex' or 'rounds'"),
        ("segment.method=components", "has `far`, which components does not use"),
        ("segment.smooth=2", "has `smooth`, which mutex does not use"),
        ("segment.far=[0, 1, 1]", "segment.far.0 is 0"),
        ("segment.farr=1", "Did you mean `far`?"),
        ("input.channels=[0]", "mutex takes four affinities, but the input has 1"),
        ("output.mesj=a.obj", "Did you mean `mesh`?"),
        ("output.mesh=raw.zarr/raw/a.obj", "the input"),
    ],
)
def test_the_config_takes_keys_and_choices_from_the_tables(mutex_job, override, words):
    reply = mutex_job.cli("plan", "--set", override)
    assert (reply.code, words in reply.err) == (2, True), reply.text


def test_a_prediction_refuses_the_stage_of_another_task(job):
    assert "which draws objects; move it" in job.cli("plan", "--set", "output.mesh=a.obj").err


def test_rounds_are_killed_resume_and_redo_only_the_cells_above_an_edit(rounds_job):
    job, inside = rounds_job, np.ones((12, 30, 40), bool)
    inside[:, 20:, :8] = False
    job.settings["mask"] = write_volume(job.folder / "mask.zarr", inside.astype("u1"), **PLACEMENT)
    run_until_killed(job, "merge-2", 0)
    stages = done(job)
    assert list(stages) == ["pieces", "merge-1", "merge-2", "merge-3", "merge", "s0"]
    assert (stages["merge-1"], stages["merge-2"][1], stages["merge-3"]) == ((6, 6), 2, (0, 1))
    next(job.run_folder.glob("run-*/merge-1/0/3.zip")).unlink()
    run(job)
    assert_components(job, inside)
    assert_verifies(job)
    job.raw[:, 2, :16] = zarr.open_array(job.input)[:, 2, :16] = 255
    assert job.run(redo=["changed"]).computed == 4 + 1 + 1 + 1 + 1 + 28
    assert_components(job, inside)


@pytest.mark.slow
def test_rounds_and_a_mesh_on_workers(rounds_job):
    job = rounds_job
    job.settings["workers"]["count"], job.settings["output"]["mesh"] = 2, "objects.obj"
    job.run(serial=False)
    assert_components(job)
    assert_mesh(job)


def test_a_mesh_is_added_to_a_finished_job_with_a_table(job):
    as_segment_job(job, blobs((12, 30, 40)), method="components", threshold=0.7)
    job.settings["output"]["table"] = "objects.csv"
    run(job)
    shutil.rmtree(job.run_folder / "pieces")
    job.settings["output"]["mesh"] = "objects.obj"
    assert not job.status()["complete"]
    run_until_killed(job, "mesh", 0)
    assert job.run().computed == 1
    assert_mesh(job)
    assert_verifies(job)

    # Each stage is known by its name, whichever others the job has.
    del job.settings["output"]["table"]
    assert job.run().computed == 0
    assert_verifies(job)
    job.settings["output"]["table"] = "objects.csv"
    run(job)
    assert_verifies(job)


def test_a_mesh_is_made_again_after_each_of_its_needs(job):
    as_segment_job(job, blobs((12, 30, 40)), method="components", threshold=0.7)
    job.settings["output"] |= {"table": "objects.csv", "mesh": "objects.obj"}
    run(job)
    (job.output / "0/0/0").unlink()
    assert job.run().computed == 2  # the block and the mesh, but not the table
    job.raw[:3] = zarr.open_array(job.input)[:3] = 0
    run(job, "--redo", "changed")
    assert_mesh(job)
    (job.folder / "objects.obj").unlink()
    next(job.run_folder.glob("run-*/merge.zip")).unlink()
    run(job)
    assert_mesh(job)
    assert_verifies(job)
