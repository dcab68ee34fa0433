"""The cache of complete jobs knows a job only while none of its files has changed."""

import shutil

import pytest
import tifffile

from blockpredict.jobs.completion_cache import CompletionCache
from blockpredict.jobs.expanding import load_jobs
from blockpredict.scheduler.job import ActiveJob
from blockpredict.storage import listing
from tests.jobs import noise, write_volume
from tests.outputs import models


@pytest.fixture
def job(job, monkeypatch):
    monkeypatch.setattr(listing, "_FINE_TICK_NS", -1)  # the files of a test are young
    for name in ("red", "green"):
        tifffile.imwrite(job.folder / f"{name}.tif", noise((16, 32)))
    write_volume(job.folder / "mask.zarr/m", noise((16, 32)) > 9)
    shutil.copy(models.__file__, job.folder)
    job.settings |= {
        "model": {"factory": "models.py:Inverse"},
        "input": {"path": ["red.tif", "green.tif"]},
        "mask": "mask.zarr/m",
        "output": {"path": "a.tif", "zarr_format": 2},
        "blocks": {"shape": [16, 16]},
    }
    return job


def known(job):
    return CompletionCache().look_up(load_jobs(job.config).selected[0].config)


@pytest.mark.parametrize(
    "name",
    [
        "green.tif",
        "mask.zarr/m/0.1",
        "mask.zarr/m/.zarray",
        "models.py",
        "a.tif",
        "a.tif.blockpredict/0/0/1",
        "a.tif.blockpredict/.blockpredict/plan.json",
        "a.tif.blockpredict/.blockpredict/run-*/s0.done",
    ],
)
def test_a_lost_file_voids_it(job, name):
    job.run()
    assert (known(job).total, known(job).masked) == (3, 0)
    next(job.folder.glob(name)).unlink()
    assert known(job) is None


def test_another_setting_voids_it(job):
    job.run()
    job.settings["workers"]["cpus"] = 1
    assert known(job)
    job.settings["input"]["normalize"] = "none"
    assert known(job) is None


def test_it_does_not_vouch_for_a_chunk_that_was_lost_during_the_run(job, monkeypatch):
    finish = ActiveJob.finish

    def finish_and_lose(*arguments):
        finish(*arguments)
        (job.folder / "a.tif.blockpredict/0/0/1").unlink()

    monkeypatch.setattr(ActiveJob, "finish", finish_and_lose)
    job.run()
    assert known(job) is None


def test_it_serves_a_job_without_blocks_once_that_was_checked(job):
    job.run()
    shutil.rmtree(job.folder / "a.tif.blockpredict")
    assert known(job) is None
    job.run()
    assert known(job)
    (job.folder / "a.tif").write_bytes(b"theirs")
    assert known(job) is None
