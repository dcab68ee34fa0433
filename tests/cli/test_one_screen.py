"""`plan` and `status` fit on a terminal of 24 lines and 80 columns."""

import re
from pathlib import Path

import numpy as np
import pytest

from blockpredict.cli import invoke
from blockpredict.cli.job_table import say_job
from blockpredict.cli.status import _rows, _state_and_stage
from blockpredict.cli.terminal import fitted
from blockpredict.jobs.expanding import load_jobs
from blockpredict.scheduler.progress import Failure, Progress
from blockpredict.tools.demo import write_demo
from blockpredict.tools.status import STATES, StageStatus, Status


@pytest.fixture
def screen(monkeypatch, tmp_path, capsys):
    def lines():
        found = re.sub(r"\x1b\[.*?m", "", capsys.readouterr().out).splitlines()
        assert len(found) < 24 and max(map(len, found)) <= 80, "\n".join(found)
        return found

    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return lines


def test_the_plan_of_a_segmentation_with_a_table_and_meshes(screen):
    write_demo(Path(), "neurons")
    assert invoke(["plan", "config.yaml", "--only", "step=neurons"]) == 0
    lines = screen()
    assert lines[1].startswith("Work")
    assert {"Table     neurons.csv", "Meshes    meshes"} <= set(lines)


def test_the_status_of_many_stages_and_failures(screen, job):
    done = {"Pieces": 9000, "Merge": 9000, "Labels": 8000, "Table": 0, "Meshes": 0}
    stages = [StageStatus(t, t, None, t == "Pieces", 9000, n, 0) for t, n in done.items()]
    failure = Failure(stage="Labels", index=0, block="block 0", cause="a long story, " * 8)
    states = np.full((10, 30, 30), STATES.index("done"), np.uint8)
    states[:, :9] = STATES.index("masked")
    report = Progress(total=1, done=0, masked=0)
    status = Status(stages, report=report, failures=[failure] * 50, states=states)
    say_job(load_jobs(job.config).selected[0], _rows(status))
    lines = screen()
    assert lines[1].startswith("Failed")
    expected = [
        "Labels    8,000 of 9,000 done, 50 failed",
        "Done      Merge",
        "Waiting   Table, Meshes",
    ]
    assert set(expected) <= set(lines)
    assert _state_and_stage(status) == "failed at Labels"


def test_only_paths_in_the_current_folder_are_shortened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = f"/mnt{tmp_path}/b {tmp_path}2/c {tmp_path}/ {'long ' * 50}"
    assert list(fitted([("", f"{tmp_path}/a {others}")])) == [("", f"a {others}")]
