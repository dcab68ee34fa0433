"""Whole runs on a real SLURM, and on a mock LSF."""

import json
import os
import shlex
import signal
import subprocess

import pytest

from tests.jobs import COMMAND, Job
from tests.launchers.fixtures import wait_until
from tests.scheduler.processes import finish, wait_until_gone

pytestmark = pytest.mark.slow


@pytest.fixture(params=[pytest.param("slurm", marks=pytest.mark.slurm), "lsf"])
def cluster(request, job):
    job.settings["workers"] |= {"launcher": request.param, "gpus": 0, "cpus": 1}
    return request.getfixturevalue(request.param)


def job_name(job):
    return json.loads((job.run_folder / "session.json").read_text())["name"]


def live_jobs(job, cluster):
    """Of every session so far. Each has left a folder of journals, or a log, with its name."""
    names = {folder.name for folder in (job.run_folder / "journals").iterdir()}
    return [job_id for name in names for job_id in cluster.live_jobs(name)]


def test_a_run_from_an_awkward_path_completes_and_leaves_no_job(cluster, job, capsys):
    awkward = Job(job.folder / "a b,c 'd' \"e\" %j %J $HOME `x`", capsys)
    awkward.settings["workers"] = job.settings["workers"] | {
        "count": 2,
        "memory": "2GB",
        "time": "10m",
        "queue": "gpu",
        "setup": ["echo set up in $SHLVL"],
        "prefix": ["env", "GREETING=a b; $(c)"],
    }
    assert "exec env 'GREETING=a b; $(c)'" in awkward.cli("plan").out
    awkward.run(serial=False)
    awkward.assert_exact()
    assert live_jobs(awkward, cluster) == []
    assert any("set up in" in log.read_text() for log in (awkward.run_folder / "logs").iterdir())


def test_jobs_that_cannot_start_end_the_run_with_their_log(cluster, job):
    job.settings["workers"]["setup"] = ["echo no module named cuda; false"]
    reply = job.cli("run")
    assert reply.code == 1
    assert "Workers keep failing" in reply.err and "  no module named cuda" in reply.err
    assert len(list((job.run_folder / "logs").glob("*-[0-9]*.log"))) == 3
    assert live_jobs(job, cluster) == []


def test_a_queue_that_does_not_exist_ends_the_run_with_the_clusters_message(cluster, job):
    job.settings["workers"] |= {"queue": "nowhere", "count": 60}
    reply = job.cli("run")
    assert reply.code == 1
    assert "invalid partition" in reply.err.lower() or "No such queue" in reply.err


@pytest.mark.parametrize("ending", ["sigterm", "cancel", "next run"])
def test_no_job_outlives_a_run_however_it_ends(cluster, job, faults, ending):
    process, worker = faults.start_and_hold()
    name = job_name(job)
    assert len(cluster.live_jobs(name)) == 1
    if ending == "sigterm":
        process.terminate()
        faults.set(poison="", delay=0.5)
        finish(process, 143)
    else:
        os.kill(worker, signal.SIGSTOP)  # or it would leave by itself
        process.kill()
        process.wait()
        faults.set(poison="")
        reply = job.cli("cancel") if ending == "cancel" else job.cli("run", "--serial")
        assert reply.code == 0
    assert cluster.live_jobs(name) == []


def test_workers_leave_when_the_scheduler_is_killed(lsf, job, faults):
    job.settings["workers"] |= {"launcher": "lsf", "gpus": 0}
    process, worker = faults.start_and_hold()
    process.kill()
    wait_until_gone([worker])
    wait_until(lambda: not lsf.live_jobs())


def test_a_job_with_two_gpus_runs_two_workers_and_survives_scancel(slurm, job, faults):
    job.settings["workers"] |= {"launcher": "slurm", "gpus": 2, "cpus": 2}
    job.settings["blocks"]["retries"] = 0
    process, held = faults.start_and_hold()
    wait_until(lambda: len(faults.pids("busy")) == 2)
    name = job_name(job)
    (first,) = slurm.live_jobs(name)
    slurm.run("scancel", first)
    faults.waiting_worker(other_than=[held])
    faults.set(poison="")
    finish(process)
    assert len(faults.pids("busy")) > 2
    job.assert_exact()
    assert slurm.live_jobs(name) == []


def test_the_scheduler_may_itself_be_a_job_and_queued_jobs_do_not_delay_its_end(slurm, job):
    # Beside the scheduler's job, the node has room for only one of these.
    job.settings["workers"] |= {"launcher": "slurm", "gpus": 0, "cpus": 4, "count": 5}
    log = job.folder / "outer.log"
    command = f"{shlex.join([*COMMAND, 'run', job.config])}; echo exit code $?"
    subprocess.run(["sbatch", f"--output={log}", f"--wrap={command}"], check=True)
    wait_until(lambda: log.exists() and "exit code" in log.read_text(), 120)
    assert "exit code 0" in log.read_text()
    job.assert_exact()
    assert live_jobs(job, slurm) == []


def test_a_job_that_wants_a_gpu_does_not_fall_back_to_the_cpu(lsf, job, monkeypatch):
    job.settings["workers"] |= {
        "launcher": "lsf",
        "device": "auto",
        "setup": ["export CUDA_VISIBLE_DEVICES="],
    }
    reply = job.cli("run")
    assert reply.code == 1
    assert "sees no such GPU" in reply.err
    assert (len(lsf.jobs()), job.status()["done"]) == (3, 0)
