"""A new launcher is one file and one line in the table."""

import os
from pathlib import Path

import pytest

import blockpredict
from blockpredict import tables
from blockpredict.config import WorkersConfig
from blockpredict.config.descriptions import descriptions
from blockpredict.errors import ConfigError
from tests.launchers.toy_launcher import ToyLauncher

ROW = "tests.launchers.toy_launcher:ToyLauncher"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def toy_job(job, monkeypatch, tmp_path):
    monkeypatch.setitem(tables.LAUNCHERS, "toy", ROW)
    # Workers are processes of their own, and need the line as well.
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        f"from blockpredict import tables\ntables.LAUNCHERS['toy'] = {ROW!r}\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{ROOT}", prepend=os.pathsep)
    job.settings["workers"] |= {"launcher": "toy", "host": "127.0.0.1"}
    return job


@pytest.mark.slow
def test_it_runs_a_job(toy_job):
    blockpredict.run(toy_job.config)
    toy_job.assert_exact()
    logs = Path(blockpredict.plan(toy_job.config).run_dir, "logs").glob("*-1.log")
    assert [log.read_text().split()[0] for log in logs] == ["toy"]


def test_plan_shows_its_script(toy_job):
    plan = blockpredict.plan(toy_job.config)
    assert plan.launcher == "toy" and plan.job_script.startswith("echo toy JOB; exec ")


def test_a_host_without_its_programs_is_refused(toy_job, monkeypatch):
    monkeypatch.setattr(ToyLauncher, "programs", ("toysub",))
    with pytest.raises(ConfigError, match="is toy, but `toysub` is not on the PATH"):
        blockpredict.run(toy_job.config)


def test_the_config_takes_its_choices_from_the_table(toy_job):
    toy_job.settings["workers"]["launcher"] = "pbs"
    with pytest.raises(ConfigError, match=r"is 'pbs'\. It should be 'local', .*'toy' or 'none'"):
        blockpredict.plan(toy_job.config)


def test_the_reference_has_every_launcher():
    row = descriptions(WorkersConfig)["launcher"]
    assert [name for name in tables.LAUNCHERS if f"`{name}`" not in row] == []
