from pathlib import Path

import pytest

from blockpredict.config import WorkersConfig
from blockpredict.errors import ConfigError, LauncherError
from blockpredict.launchers import cluster_command
from blockpredict.launchers.base import AllocationSpec, AllocationStatus
from blockpredict.launchers.lsf import LsfLauncher
from tests.launchers.fixtures import wait_until

STATUSES = {
    "PEND|-|-|New job is waiting;\n Not enough hosts;": AllocationStatus(
        "pending", "New job is waiting"
    ),
    "PSUSP|-|-|-": AllocationStatus("pending", "PSUSP"),
    "RUN|-|-|-": AllocationStatus("running"),
    "SSUSP|-|-|-": AllocationStatus("running", "SSUSP"),
    "UNKWN|-|-|-": AllocationStatus("running", "UNKWN"),
    "ZOMBI|-|-|-": AllocationStatus("ended", "ZOMBI", "preempted"),
    "DONE|-|-|-": AllocationStatus("ended", "DONE"),
    "EXIT|137|-|-": AllocationStatus("ended", "EXIT, exit code 137", "killed"),
    "EXIT|87|-|-": AllocationStatus("ended", "EXIT, exit code 87", "timeout"),
    "EXIT|130|TERM_MEMLIMIT|-": AllocationStatus("ended", "TERM_MEMLIMIT", "memory"),
    "EXIT|140|TERM_RUNLIMIT: late|-": AllocationStatus("ended", "TERM_RUNLIMIT: late", "preempted"),
    "EXIT|-|TERM_PREEMPT|-": AllocationStatus("ended", "TERM_PREEMPT", "preempted"),
    "EXIT|2|TERM_CWD_NOTEXIST|-": AllocationStatus("ended", "TERM_CWD_NOTEXIST"),
}


def make_launcher(logs: Path, command=("sh", "-c", "exec sleep 600"), **keys) -> LsfLauncher:
    return LsfLauncher(AllocationSpec("run", WorkersConfig(**keys), command, logs))


@pytest.mark.parametrize("row", STATUSES)
def test_states(reply, tmp_path, row):
    reply("bjobs", f"7|run|{row}\n8|another|RUN|-|-|-\n", "Job <9> is not found\n", exit_code=255)
    assert make_launcher(tmp_path).poll(["7", "8", "9"]) == {"7": STATUSES[row]}


@pytest.mark.parametrize(
    "bjobs",
    [
        {"stderr": "LSF is down. Please wait ..."},
        {"stdout": "7|run|RUN|-|-|-\n", "exit_code": 255},
        {"stderr": "Job <7> is not found\nInternal error", "exit_code": 255},
    ],
)
def test_a_poll_that_skips_a_job_has_failed(reply, tmp_path, bjobs):
    reply("bjobs", **bjobs)
    with pytest.raises(LauncherError, match="no answer about job"):
        make_launcher(tmp_path).poll(["7", "8"])


def test_polls_work_again_after_a_passing_fault(lsf, tmp_path):
    lsf.hold()
    launcher = make_launcher(tmp_path)
    job_id = launcher.submit("job", 0)
    assert launcher.poll([job_id]) == {}
    lsf.fail_polls(2)
    with pytest.raises(LauncherError, match="LIM is down"):
        launcher.poll([job_id])
    with pytest.raises(LauncherError, match="LIM is down"):
        launcher.find()
    assert launcher.poll([job_id])[job_id].state == "pending"
    lsf.hold(False)
    assert wait_until(lambda: launcher.poll([job_id])[job_id].state == "running")


def test_a_job_can_be_cancelled_before_bjobs_shows_it(lsf, tmp_path):
    lsf.hide_jobs()
    launcher = make_launcher(tmp_path)
    launcher.cancel([launcher.submit("job", 0)])
    assert wait_until(lambda: not lsf.live_jobs())


def test_the_job_of_a_submit_that_timed_out_is_found(lsf, tmp_path, monkeypatch):
    lsf.stall_submits()
    launcher = make_launcher(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(cluster_command, "TIMEOUT_SECONDS", 2)
        with pytest.raises(LauncherError, match=r"within 2 s\.\n.*still trying"):
            launcher.submit("job", 0)
    assert launcher.find() == lsf.live_jobs() == ["1001"]


@pytest.mark.parametrize(
    ("reason", "log", "cause"),
    [
        ("TERM_RUNLIMIT", "ready\nwarned\n", "preempted"),
        ("TERM_MEMLIMIT", "ready\n", "memory"),
    ],
)
def test_a_job_that_lsf_ends(lsf, tmp_path, reason, log, cause):
    worker = "trap 'echo warned; exit' USR2; sleep 600 & echo ready; wait"
    launcher = make_launcher(tmp_path, ["sh", "-c", worker])
    job_id = launcher.submit("job", 0)
    path = tmp_path / "job.log"
    wait_until(lambda: path.exists() and path.read_text())
    lsf.end(job_id, reason)
    status = wait_until(lambda: launcher.poll([job_id]))[job_id]
    assert status.cause == cause
    assert path.read_text().replace("User defined signal 2\n", "") == log


def test_cancel_forgives_only_a_job_that_ended_meanwhile(reply, tmp_path):
    reply("bjobs", "7|run|RUN|-|-|-\n")
    reply("bkill", stderr="Job <7>: Job has already finished", exit_code=255)
    make_launcher(tmp_path).cancel(["7"])
    reply("bkill", stderr="Job <7>: User permission denied", exit_code=255)
    with pytest.raises(LauncherError, match="permission denied"):
        make_launcher(tmp_path).cancel(["7"])


def test_extra_args_replace_an_option_but_add_to_the_resource_string(tmp_path):
    extra_args = ["-gpu", "num=1:mode=shared", "-R", "select[a100]", "-Jd", "mine"]
    script = make_launcher(tmp_path, extra_args=extra_args).script("job")
    assert script.count("-gpu") == 1
    assert "span[hosts=1]" in script
    assert "-gpu num=1:mode=shared -R 'select[a100]' -Jd mine\n" in script


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (["-R", "select[a100] rusage[tmp=5:mem=4000]"], "rusage[mem=1024MB]"),
        (["-R", "span[ptile=4]"], "span[hosts=1]"),
        (["-R", "rusage[ngpus_physical=1]"], "-gpu"),
        (["-W", "5"], "-wt"),
        (["-oo", "report"], "-o /dev/null"),
    ],
)
def test_extra_args_replace_our_request_of_the_same_kind(tmp_path, theirs, ours):
    keys = {"memory": "1GB", "time": "4h"}
    assert ours in make_launcher(tmp_path, extra_args=["-R", "select[mem>9]"], **keys).script("job")
    assert ours not in make_launcher(tmp_path, extra_args=theirs, **keys).script("job")


def test_extra_args_that_would_rename_the_job_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="has `-J`"):
        make_launcher(tmp_path, extra_args=["-J", "mine"])
