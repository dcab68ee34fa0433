import re
import uuid
from pathlib import Path

import pytest

from blockpredict.config import WorkersConfig
from blockpredict.errors import ConfigError, LauncherError
from blockpredict.launchers.base import JobSpec, JobStatus
from blockpredict.launchers.slurm import SlurmLauncher
from tests.launchers.fixtures import wait_until

STATUSES = {
    "PENDING|0|Resources": JobStatus("pending", "Resources"),
    "PENDING|0|None": JobStatus("pending", "PENDING"),
    "PENDING|0|ReqNodeNotAvail, May be reserved": JobStatus(
        "pending", "ReqNodeNotAvail, May be reserved"
    ),
    "RUNNING|0|None": JobStatus("running"),
    "SUSPENDED|0|None": JobStatus("running", "SUSPENDED"),
    "COMPLETING|0|None": JobStatus("running", "COMPLETING"),
    "A_NEW_STATE|0|None": JobStatus("running", "A_NEW_STATE"),
    "COMPLETED|0|None": JobStatus("ended", "COMPLETED"),
    "FAILED|768|NonZeroExitCode": JobStatus("ended", "FAILED, exit code 3"),
    "FAILED|9|JobLaunchFailure": JobStatus("ended", "FAILED, killed by signal 9"),
    "FAILED|4021|JobLaunchFailure": JobStatus("ended", "FAILED, JobLaunchFailure"),
    "OUT_OF_MEMORY|253|OutOfMemory": JobStatus("ended", "OUT_OF_MEMORY", out_of_memory=True),
    "TIMEOUT|15|TimeLimit": JobStatus("ended", "TIMEOUT", interrupted=True),
    "PREEMPTED|0|None": JobStatus("ended", "PREEMPTED", interrupted=True),
    "NODE_FAIL|0|NodeDown": JobStatus("ended", "NODE_FAIL", interrupted=True),
}


def make_launcher(logs: Path, command=("true",), name="run", **keys) -> SlurmLauncher:
    return SlurmLauncher(JobSpec(name, WorkersConfig(cpus=1, gpus=0, **keys), command, logs))


@pytest.mark.parametrize("row", STATUSES)
def test_states(reply, tmp_path, row):
    reply("squeue", f"CLUSTER: north\n7|{row}|run|\n8|RUNNING|0|None|run|\n")
    assert make_launcher(tmp_path).poll(["7"]) == {"7": STATUSES[row]}


@pytest.mark.parametrize(
    ("squeue", "message"),
    [
        ({"stderr": "Unable to contact slurm controller", "exit_code": 1}, "Unable to contact"),
        ({"stdout": "7 |RUNNING |run"}, "unknown form"),
    ],
)
def test_a_failed_poll_is_not_a_dead_job(reply, tmp_path, squeue, message):
    reply("squeue", **squeue)
    with pytest.raises(LauncherError, match=message):
        make_launcher(tmp_path).poll(["7"])


@pytest.mark.parametrize("stdout", ["42\n", "42;north\n", "Billed to 1234\n42\n"])
def test_the_job_id_is_found(reply, tmp_path, stdout):
    reply("sbatch", stdout)
    assert make_launcher(tmp_path).submit("job", 0) == "42"


def test_a_submit_without_an_id_is_an_error(reply, tmp_path):
    reply("sbatch", stderr="sbatch: Job 42 to start at noon")
    with pytest.raises(LauncherError, match="no job id"):
        make_launcher(tmp_path, extra_args=["--test-only"]).submit("job", 0)


def test_cancel_forgives_only_a_job_that_ended_meanwhile(reply, tmp_path):
    reply("squeue", "7|RUNNING|0|None|run|\n")
    reply("scancel", stderr="Kill job error on job id 7: Invalid job id specified", exit_code=1)
    make_launcher(tmp_path).cancel(["7"])
    reply("scancel", stderr="Kill job error on job id 7: Socket timed out", exit_code=1)
    with pytest.raises(LauncherError, match="Socket timed out"):
        make_launcher(tmp_path).cancel(["7"])


@pytest.mark.parametrize("argument", ["-J", "-Jmine", "--job-name=mine", "-M", "--clusters=north"])
def test_extra_args_that_would_hide_the_job_are_refused(tmp_path, argument):
    with pytest.raises(ConfigError, match=re.escape(f"has `{argument}`")):
        make_launcher(tmp_path, extra_args=[argument])


@pytest.mark.slurm
def test_slurm_records_the_requests_and_its_warning_reaches_the_worker(slurm, tmp_path, request):
    worker = "trap 'echo warned; kill $!; exit' USR2; sleep 600 & echo ready; wait"
    name = f"test-{uuid.uuid4().hex[:12]}"
    keys = {"memory": "0.5GB", "time": "90s", "extra_args": ["-vJmine"]}  # -J, in a group
    launcher = make_launcher(tmp_path, ["sh", "-c", worker], name, **keys)
    request.addfinalizer(lambda: launcher.cancel(launcher.find()))
    job_id = launcher.submit("job", 0)
    log = tmp_path / "job.log"
    wait_until(lambda: log.exists() and "ready" in log.read_text())

    recorded = set(slurm.run("scontrol", "show", "job", job_id).split())
    slurm.run("scancel", "--batch", "--signal=USR2", job_id)

    assert {f"JobName={name}", "MinMemoryNode=512M", "TimeLimit=00:02:00", "Requeue=0"} <= recorded
    wait_until(lambda: not slurm.live_jobs(name))
    assert log.read_text() == "ready\nwarned\n"
