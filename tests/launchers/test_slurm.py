import contextlib
import re
import uuid
from pathlib import Path

import pytest

from blockpredict.config import WorkersConfig
from blockpredict.errors import ConfigError, LauncherError
from blockpredict.launchers.base import AllocationSpec, AllocationStatus
from blockpredict.launchers.slurm import SlurmLauncher
from blockpredict.launchers.slurm_requests import requests
from tests.launchers.fixtures import wait_until

NO_LOG = "FAILED, its log could not be opened on the node"
# extra_args, and which of our requests are left beside them.
CPUS, GPUS, MEMORY = "--cpus-per-task=1", "--gres=gpu:1", "--mem=1024M"
REPLACEMENTS = {
    "--mem-per-cpu=100M": {CPUS, GPUS},
    "--mem-per-gpu 100M": {CPUS, GPUS},
    "--mem 100M": {CPUS, GPUS},
    "--gpus=2": {CPUS, MEMORY},
    "-G2": {CPUS, MEMORY},
    "--gpus-per-node 2": {CPUS, MEMORY},
    "--gpus-per-task=2": {CPUS, MEMORY},
    "--gres gpu:2": {CPUS, MEMORY},
    "--cpus-per-gpu=2": {GPUS, MEMORY},
    "-c 2": {GPUS, MEMORY},
    "--mem-bind=local --gres-flags=enforce-binding --comment --gpu": {CPUS, GPUS, MEMORY},
}
STATUSES = {
    "PENDING|0|Resources": AllocationStatus("pending", "Resources"),
    "PENDING|0|None": AllocationStatus("pending", "PENDING"),
    "PENDING|0|ReqNodeNotAvail, May be reserved": AllocationStatus(
        "pending", "ReqNodeNotAvail, May be reserved"
    ),
    "RUNNING|0|None": AllocationStatus("running"),
    "SUSPENDED|0|None": AllocationStatus("running", "SUSPENDED"),
    "COMPLETING|0|None": AllocationStatus("running", "COMPLETING"),
    "A_NEW_STATE|0|None": AllocationStatus("running", "A_NEW_STATE"),
    "COMPLETED|0|None": AllocationStatus("ended", "COMPLETED"),
    "FAILED|768|NonZeroExitCode": AllocationStatus("ended", "FAILED, exit code 3"),
    "FAILED|9|JobLaunchFailure": AllocationStatus("ended", "FAILED, killed by signal 9", "killed"),
    "FAILED|4021|JobLaunchFailure": AllocationStatus("ended", NO_LOG),
    "FAILED|4020|JobLaunchFailure": AllocationStatus("ended", "FAILED, JobLaunchFailure (4020)"),
    "FAILED|139|JobLaunchFailure": AllocationStatus("ended", "FAILED, killed by signal 11"),
    "RUNNING|0:0|None": AllocationStatus("running"),
    "EXPEDITING|0:0|None": AllocationStatus("pending", "EXPEDITING"),
    "FAILED|87:0|NonZeroExitCode": AllocationStatus("ended", "FAILED, exit code 87", "timeout"),
    "FAILED|3:0|NonZeroExitCode": AllocationStatus("ended", "FAILED, exit code 3"),
    "FAILED|0:9|RaisedSignal:9(Killed)": AllocationStatus(
        "ended", "FAILED, killed by signal 9", "killed"
    ),
    "FAILED|0:53|RaisedSignal:53(Real-time_signal_19)": AllocationStatus("ended", NO_LOG),
    "FAILED|a new form|NonZeroExitCode": AllocationStatus(
        "ended", "FAILED, NonZeroExitCode (a new form)"
    ),
    "OUT_OF_MEMORY|0:125|OutOfMemory": AllocationStatus("ended", "OUT_OF_MEMORY", "memory"),
    "OUT_OF_MEMORY|253|OutOfMemory": AllocationStatus("ended", "OUT_OF_MEMORY", "memory"),
    "TIMEOUT|15|TimeLimit": AllocationStatus("ended", "TIMEOUT", "preempted"),
    "PREEMPTED|0|None": AllocationStatus("ended", "PREEMPTED", "preempted"),
    "NODE_FAIL|0|NodeDown": AllocationStatus("ended", "NODE_FAIL", "preempted"),
}


def make_launcher(logs: Path, command=("true",), name="run", **keys) -> SlurmLauncher:
    return SlurmLauncher(
        AllocationSpec(name, WorkersConfig(**{"cpus": 1, "gpus": 0} | keys), command, logs)
    )


def requested(**keys) -> list[str]:
    spec = AllocationSpec("run", WorkersConfig(cpus=1, **keys), ["true"], Path())
    return [argument for group in requests(spec) for argument in group]


@pytest.mark.parametrize("theirs", REPLACEMENTS)
def test_extra_args_replace_our_request_of_the_same_kind(theirs):
    arguments = requested(memory="1GB", extra_args=theirs.split())
    assert set(arguments) == {"--nodes=1", "--ntasks=1", *REPLACEMENTS[theirs], *theirs.split()}


def test_tres_per_task_replaces_what_it_names():
    assert {CPUS, GPUS} & {*requested(extra_args=["--tres-per-task=gres/gpu:2"])} == {CPUS}
    assert {CPUS, GPUS} & {*requested(extra_args=["--tres-per-task=cpu=2"])} == {GPUS}


def test_a_gres_of_another_kind_keeps_the_gpus():
    assert requested(extra_args=["--gres", "lscratch:50"])[-1] == "--gres=lscratch:50,gpu:1"


def test_another_time_limit_takes_our_warning_with_it():
    assert requested(gpus=0, time="4h", extra_args=["-t5"])[2:] == [CPUS, "-t5"]


@pytest.mark.slurm
def test_sbatch_accepts_each_replacement(slurm):
    for theirs in REPLACEMENTS:
        arguments = requested(memory="1GB", extra_args=theirs.split())
        slurm.run("sbatch", "--test-only", *arguments, "--wrap=true")


@pytest.mark.slurm
@pytest.mark.parametrize(("label", "reason"), [("folder", NO_LOG), ("job", "by signal 9")])
def test_how_a_real_job_failed(slurm, tmp_path, label, reason):
    launcher = make_launcher(tmp_path, ["sh", "-c", "kill -9 $$"], f"test-{uuid.uuid4().hex[:12]}")
    (tmp_path / "folder.log").mkdir()
    job_id = launcher.submit(label, 0)
    wait_until(lambda: launcher.poll([job_id])[job_id].state == "ended")
    assert launcher.poll([job_id])[job_id].reason.endswith(reason)


@pytest.mark.slurm
def test_jobs_are_cancelled_though_squeue_fails(slurm, reply, tmp_path, request):
    name = f"test-{uuid.uuid4().hex[:12]}"
    ours, other = (make_launcher(tmp_path, name=n, extra_args=["-H"]) for n in (name, f"{name}2"))
    ids = [ours.submit("job", 0), other.submit("job", 0)]
    request.addfinalizer(lambda: other.cancel(ids[1:]))
    reply("squeue", exit_code=1)
    with contextlib.suppress(LauncherError):  # scancel may complain of the other job
        ours.cancel(ids)
    (tmp_path / "replies/squeue").unlink()
    assert (ours.find(), other.find()) == ([], ids[1:])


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
