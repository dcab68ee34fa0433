"""A kind of stage that the scheduler, the worker and `status` have never heard of."""

import os
from pathlib import Path

import pytest

import blockpredict
from blockpredict import stages
from tests.stages.block_sums import BlockSums


@pytest.fixture
def sums(job, monkeypatch):
    """The line in the table: here, and through sitecustomize in workers."""
    folder = job.folder / "sums"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        "from blockpredict.stages import STAGE_KINDS\n"
        "from tests.stages.block_sums import BlockSums\n"
        "STAGE_KINDS.append(BlockSums)\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parents[2]}")
    monkeypatch.setenv("SUMS", str(folder))
    monkeypatch.setattr(stages, "STAGE_KINDS", [*stages.STAGE_KINDS, BlockSums])
    return folder


@pytest.mark.parametrize("serial", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_runs_shows_in_status_and_resumes(job, sums, serial):
    (sums / "5.broken").touch()
    with pytest.raises(blockpredict.IncompleteError, match=r"block 5 of sums .* a broken block"):
        job.run(serial=serial)
    status = job.status()
    assert status["stages"][1] == {"name": "sums", "total": 12, "done": 11, "masked": 0}
    assert (status["complete"], len(status["levels"])) == (False, 1)
    assert "Sums      11 done, 1 failed" in job.cli("status").out

    (sums / "5.broken").unlink()
    assert job.run().computed == 1
    rows = [(sums / f"{index}.txt").read_text().split() for index in range(12)]
    assert sum(float(total) for total, _ in rows) == pytest.approx(job.stored().sum(dtype=float))
    assert (int(rows[0][1]) == os.getpid()) == serial


def test_a_repair_reaches_what_was_made_from_the_block(job, sums):
    job.run()
    (job.output / "0/0/0/1").unlink()
    job.cli("verify", "--all", "--sample", 0, "--repair")
    assert [stage["done"] for stage in job.status()["stages"]] == [11, 11]
    assert job.run().computed == 2
