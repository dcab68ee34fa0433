"""What both cluster launchers promise, against a real SLURM and the mock LSF."""

import json
import os
import signal
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import pytest

from blockpredict.config import WorkersConfig
from blockpredict.errors import LauncherError
from blockpredict.launchers.base import AllocationSpec, AllocationStatus, Launcher
from blockpredict.launchers.lsf import LsfLauncher
from blockpredict.launchers.slurm import SlurmLauncher
from tests.launchers.fixtures import wait_until

REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
HELD = ["-H"]  # the same to sbatch and bsub


class Cluster:
    """Makes launchers of one kind, and reads the logs of their jobs."""

    def __init__(self, kind: str, logs: Path) -> None:
        self.kind = kind
        self.logs = logs
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.launchers: list[Launcher] = []

    def launcher(self, command: Sequence[str] = ("true",), name: str = "", **keys) -> Launcher:
        workers = WorkersConfig(**{"launcher": self.kind, "cpus": 1, "gpus": 0, **keys})
        spec = AllocationSpec(name or self.name, workers, command, self.logs)
        self.launchers.append({"slurm": SlurmLauncher, "lsf": LsfLauncher}[self.kind](spec))
        return self.launchers[-1]

    def log(self, label: str = "job") -> str:
        path = self.logs / f"{label}.log"
        return path.read_text() if path.exists() else ""


@pytest.fixture(params=[pytest.param("slurm", marks=pytest.mark.slurm), "lsf"])
def cluster(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Cluster]:
    request.getfixturevalue(request.param)
    cluster = Cluster(request.param, tmp_path / "logs")
    yield cluster
    for launcher in cluster.launchers:
        launcher.cancel(launcher.find())


def wait_for(launcher: Launcher, job_id: str, state: str) -> AllocationStatus:
    def reached() -> AllocationStatus | None:
        status = launcher.poll([job_id]).get(job_id)
        return status if status and status.state == state else None

    return wait_until(reached)


def run_job(launcher: Launcher) -> AllocationStatus:
    return wait_for(launcher, launcher.submit("job", 0), "ended")


@pytest.mark.parametrize("odd", ["a b,c 'd' \"e\" %j %J %% $HOME `id` µ神", r"a\b \\ %j %J %%"])
def test_odd_characters_arrive_unchanged_and_the_log_is_appended(cluster, monkeypatch, odd):
    cluster.logs = cluster.logs / odd
    cluster.logs.mkdir(parents=True)
    (cluster.logs / "job.log").write_text("earlier\n")
    monkeypatch.chdir(cluster.logs)
    monkeypatch.setenv("INHERITED", odd)
    launcher = cluster.launcher(
        [sys.executable, "-IS", "-c", REPORT, odd], prefix=["env", f"P={odd}"]
    )

    status = run_job(launcher)

    earlier, report = cluster.log().splitlines()
    arguments, environment = json.loads(report)
    assert (earlier, arguments) == ("earlier", [odd, "job"])
    assert environment["INHERITED"] == environment["P"] == odd
    assert status.reason in ("COMPLETED", "DONE")
    assert [path.name for path in cluster.logs.iterdir()] == ["job.log"]


def test_a_scheduler_that_is_itself_a_job_passes_on_none_of_that(cluster, monkeypatch):
    leaked = ["SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "LSB_JOBID", "CUDA_VISIBLE_DEVICES"]
    misleading = ["SQUEUE_PARTITION", "SBATCH_ARRAY_INX", "SBATCH_GRES", "BSUB_QUIET"]
    for name in leaked + misleading:
        monkeypatch.setenv(name, "987654")
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    monkeypatch.setenv("LSF_ENVDIR", "/opt/lsf/conf")

    run_job(cluster.launcher([sys.executable, "-IS", "-c", REPORT]))

    _, environment = json.loads(cluster.log())
    assert [name for name, value in environment.items() if value == "987654"] == []
    assert "CUDA_VISIBLE_DEVICES" not in environment
    assert environment["LSF_ENVDIR"] == "/opt/lsf/conf"


def test_a_job_gets_its_requests_and_extra_args_override_them(cluster):
    report = 'echo "${SLURM_CPUS_PER_TASK:-$LSB_DJOB_NUMPROC} $CUDA_VISIBLE_DEVICES"'
    two_cpus = {"slurm": ["--cpus-per-task=2"], "lsf": ["-n", "2"]}[cluster.kind]
    requests = {"gpus": 2, "memory": "1GB", "time": "10m", "queue": "gpu", "account": "a lab"}
    run_job(cluster.launcher(["sh", "-c", report], extra_args=two_cpus, **requests))
    assert cluster.log() == "2 0,1\n"


def test_a_failed_setup_gives_its_exit_code_and_message(cluster):
    status = run_job(cluster.launcher(["echo"], setup=["echo no such module >&2; (exit 7)"]))
    assert status.reason.endswith("exit code 7")
    assert status.cause == "exit"
    assert cluster.log().startswith("no such module\nworkers.setup failed with exit code 7")


def test_a_refused_job_gives_the_clusters_message(cluster):
    launcher = cluster.launcher(queue="nowhere")
    with pytest.raises(LauncherError, match=r"invalid partition|No such queue"):
        launcher.submit("job", 0)
    assert launcher.find() == []


def test_a_pending_job_has_a_reason_and_can_be_found_and_cancelled_by_another_launcher(cluster):
    job_id = cluster.launcher(extra_args=HELD).submit("job", 0)
    successor = cluster.launcher()
    assert wait_for(successor, job_id, "pending").reason in (
        "JobHeldUser",
        "Job slot limit reached",
    )
    assert successor.find() == [job_id]
    assert list(successor.poll([job_id, "999999"])) == [job_id]
    assert successor.poll(["999999"]) == successor.poll([]) == {}

    successor.cancel([job_id])

    assert wait_for(successor, job_id, "ended").cause == "preempted"
    assert successor.find() == []


def test_cancel_ends_a_frozen_job(cluster):
    launcher = cluster.launcher(["sh", "-c", "echo $$; exec sleep 600"])
    job_id = launcher.submit("job", 0)
    worker = psutil.Process(int(wait_until(cluster.log)))
    os.kill(worker.pid, signal.SIGSTOP)
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    wait_for(launcher, job_id, "running")

    launcher.cancel([job_id])

    assert wait_for(launcher, job_id, "ended").cause == "preempted"
    assert not worker.is_running()


def test_cancel_takes_only_the_given_jobs_and_only_those_of_the_run(cluster, monkeypatch):
    launcher = cluster.launcher(extra_args=HELD)
    others = [
        cluster.launcher(name=name, extra_args=HELD)
        for name in (f"{cluster.name}-2", cluster.name.upper())
    ]
    ended, given, kept = (launcher.submit(f"job{slot}", slot) for slot in range(3))
    foreign = [other.submit("job", 0) for other in others]
    monkeypatch.setenv("SCANCEL_STATE", "RUNNING")
    launcher.cancel([ended])
    wait_for(launcher, ended, "ended")

    launcher.cancel([])
    launcher.cancel(["0", *foreign])
    launcher.cancel([ended, "999999", given, *foreign])

    wait_for(launcher, given, "ended")
    assert launcher.find() == [kept]
    assert [other.find() for other in others] == [[job_id] for job_id in foreign]
