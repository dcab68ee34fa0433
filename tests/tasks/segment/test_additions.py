"""A method is one file and one line in a table."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import zarr

from blockpredict import tables
from tests.tasks.segment.mesh_reading import read_meshes
from tests.tasks.segment.segmenting import as_segment_job, blobs, run

ROWS = [
    ("METHODS", "mutex", "tests.tasks.segment.toy_mutex:Mutex"),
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
        ("segment.method=mutx", " or 'mutex'"),
        ("segment.method=components", "has `far`, which components does not use"),
        ("segment.smooth=2", "has `smooth`, which mutex does not use"),
        ("segment.far=[0, 1, 1]", "segment.far.0 is 0"),
        ("segment.farr=1", "Did you mean `far`?"),
        ("input.channels=[0]", "mutex takes four affinities, but the input has 1"),
        ("output.meshs=a", "Did you mean `meshes`?"),
        ("output.meshes=raw.zarr/raw/a", "the input"),
    ],
)
def test_the_config_takes_keys_and_choices_from_the_tables(mutex_job, override, words):
    reply = mutex_job.cli("plan", "--set", override)
    assert (reply.code, words in reply.err) == (2, True), reply.text


def test_a_prediction_refuses_the_stage_of_another_task(job):
    assert "which draws objects; move it" in job.cli("plan", "--set", "output.meshes=a").err


@pytest.mark.slow
def test_a_method_and_meshes_on_workers(mutex_job):
    job = mutex_job
    job.settings["workers"]["count"], job.settings["output"]["meshes"] = 2, "meshes"
    job.run(serial=False)
    np.testing.assert_array_equal(job.stored(), mutex_watershed(job.raw, (1, 1, 2)))
    assert len(read_meshes(job.folder / "meshes")) == job.stored().max()
