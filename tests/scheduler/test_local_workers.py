"""The real command with local workers, and what may happen to either."""

import json
import os
import pty
import signal
import socket
import stat
import subprocess

import daisy.v2 as daisy
import psutil
import pytest
import torch

import blockpredict
from blockpredict.config.loading import load_config
from blockpredict.jobs.job import Jobs
from blockpredict.runfolder import folder as run_folder
from blockpredict.runfolder.heartbeat import Heartbeat
from blockpredict.scheduler import worker_pool
from blockpredict.scheduler.observer import Observer
from blockpredict.scheduler.scheduler import run_jobs
from tests import nets
from tests.jobs import COMMAND, files_in, kill_tree
from tests.launchers.fixtures import wait_until
from tests.scheduler.processes import family, finish, is_alive, wait_until_gone

pytestmark = pytest.mark.slow


def run_one(config, observer):
    (ended,) = run_jobs(Jobs.of_one(config), observer, serial=False, overwrite=False)
    if ended.error:
        raise ended.error


def run_with(job, on_progress):
    """A scheduler in this process, with real workers. Returns its notes."""
    notes = []

    class Watcher(Observer):
        """Passes on progress, and collects notes."""

        progressed, noted = staticmethod(on_progress), staticmethod(notes.append)

    config = load_config(job.config)
    run_one(config, Watcher())
    return "\n".join(notes)


def test_after_sigkill_of_everything_only_unfinished_blocks_are_done_again(job, faults):
    job.settings["workers"]["count"] = 2
    process, _ = faults.start_and_hold()
    # On a busy machine reads are slow, so the held worker takes a block for each I/O thread.
    wait_until(lambda: job.status()["done"] >= 3)
    members = family(process)
    kill_tree(process)
    wait_until_gone(members)
    status = job.status()
    assert not status["running"] and 3 <= status["done"] < 12
    chunks = {path: path.stat().st_mtime_ns for path in job.output.glob("0/*/*/[0-9]")}
    faults.set(poison="")

    text = finish(job.start())

    assert f"{12 - status['done']} block(s) computed" in text
    untouched = [path for path, time in chunks.items() if path.stat().st_mtime_ns == time]
    assert len(untouched) >= status["done"]
    job.assert_exact()


def test_a_finished_run_says_so_and_starts_no_process(job, monkeypatch):
    job.run()
    before = files_in(job.output)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("started a process"))
    reply = job.cli("run")
    assert (reply.code, "already complete" in reply.out) == (0, True)
    assert files_in(job.output) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_process_behind(job, faults, number):
    # A child inherits ignored signals: SIGHUP under nohup, SIGINT in a background shell job.
    process, _ = faults.start_and_hold(preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    children = family(process)
    process.send_signal(number)
    finish(process, 128 + number)
    assert len(children) == 2 and not any(map(is_alive, children))
    assert job.status()["failed"] == 0


def test_a_live_run_is_guarded_and_can_be_watched_and_cancelled(job, faults):
    process, worker = faults.start_and_hold()

    for arguments in ([], ["--overwrite"], ["--set", f"run_dir={job.folder}/another"]):
        reply = job.cli("run", *arguments)
        assert (reply.code, "Another scheduler" in reply.err) == (2, True)

    status = wait_until(lambda: (found := job.status())["workers"] and found)
    assert status["running"] is True and len(status["workers"]) == 1
    assert "Running" in job.cli("status").out

    server_file = job.run_folder / "server.json"
    address = json.loads(server_file.read_text())["address"]
    assert stat.S_IMODE(server_file.stat().st_mode) == 0o600
    members = [psutil.Process(pid) for pid in [process.pid, *family(process)]]
    assert not any(address["secret"] in str([m.cmdline(), m.environ()]) for m in members)
    holders = [
        p
        for p, content in files_in(job.folder).items()
        if address["secret"].encode() in (content or b"")
    ]
    assert [path.name for path in holders if not path.name.startswith(".")] == ["server.json"]
    listening = [c.laddr for m in members for c in m.net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", address["port"])]

    assert job.cli("cancel").code == 0
    assert "cancelled" in finish(process, 1)
    assert not is_alive(worker)


def test_workers_and_server_end_with_a_killed_scheduler(job, faults):
    process, _ = faults.start_and_hold()
    children = family(process)
    process.kill()
    wait_until_gone(children)
    assert len(children) == 2


def test_stray_bytes_and_a_worker_of_another_run_get_no_block(job, faults):
    process, _ = faults.start_and_hold()
    port = json.loads((job.run_folder / "server.json").read_text())["address"]["port"]
    for stray in (b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64, b"\0" * 64):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(stray)
    context = daisy.Context(
        hostname="127.0.0.1", port=port, task_id="other", worker_id=-1, logdir=""
    )
    with daisy.Client(context).acquire_block() as block:
        assert block is None
    faults.set(poison="")
    finish(process)
    job.assert_exact()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2, signal.SIGINT, signal.SIGKILL])
def test_a_signalled_worker_is_replaced_and_costs_no_retry(job, faults, number):
    job.settings["blocks"]["retries"] = 0
    faults.set(poison="wait")
    signalled = set()

    def signal_the_first_worker(progress):
        if progress.done and faults.pids("waiting") and not signalled:
            signalled.update(faults.pids("waiting"))
            os.kill(*signalled, number)
            faults.set(poison="")

    run_with(job, signal_the_first_worker)
    assert len(faults.pids("busy")) == 2
    job.assert_exact()


def test_a_block_that_kills_its_worker_fails_alone(job, faults):
    job.settings["blocks"]["retries"] = 0
    faults.set(poison="kill")
    reply = job.cli("run")
    assert reply.code == 1
    assert "1 block(s) failed" in reply.err and "block 1 (" in reply.err
    assert "runs out of memory" in reply.err and "blocks.shape" in reply.err
    assert job.status()["done"] == 11


def test_a_frozen_worker_is_killed_and_replaced(job, faults, monkeypatch):
    monkeypatch.setattr(worker_pool, "_LEAST_SILENCE_SECONDS", 6)
    job.settings["blocks"]["timeout"] = "3s"
    faults.set(poison="wait")
    frozen = set()

    def freeze(_):
        if not frozen and faults.pids("waiting"):
            frozen.update(faults.pids("waiting"))
            os.kill(*frozen, signal.SIGSTOP)
            faults.set(poison="")
        if frozen and not is_alive(*frozen):  # its successor may be slow without being frozen
            monkeypatch.setattr(worker_pool, "_LEAST_SILENCE_SECONDS", 600)

    assert "it froze" in run_with(job, freeze)
    assert not is_alive(*frozen)
    job.assert_exact()


def test_a_block_that_hangs_fails_at_its_timeout(job, faults):
    job.settings["blocks"] |= {"timeout": "2s", "retries": 0}
    faults.set(poison="wait")
    with pytest.raises(blockpredict.IncompleteError, match=r"block 1 \(.*blocks\.timeout"):
        job.run(serial=False)
    assert job.status()["done"] == 11


def test_a_sick_worker_retires_without_failing_a_block(job, faults):
    job.settings["blocks"]["retries"] = 0
    faults.set(poison="wait")

    def sicken_the_first_worker(_):
        if len(faults.pids("busy")) == 1 and faults.pids("waiting"):
            faults.set(sick=faults.pids("busy").pop(), poison="")

    notes = run_with(job, sicken_the_first_worker)
    assert "failed: " in notes and "ECC error" in notes
    job.assert_exact()


def test_weights_that_change_after_planning_stop_the_run(job, monkeypatch):
    # A worker that has loaded the planned weights ahead would rightly go on.
    monkeypatch.setattr("blockpredict.launchers.local.LocalLauncher._stand_by", lambda *_: None)
    weights = job.folder / "weights.pt"
    torch.save(nets.unet().state_dict(), weights)
    job.settings["model"]["weights"] = str(weights)

    class Trainer(Observer):
        """Rewrites the checkpoint just after planning."""

        def planned(self, decision):
            torch.save(nets.unet(seed=1).state_dict(), weights)

    config = load_config(job.config)
    with pytest.raises(blockpredict.IncompleteError, match="changed after the run was planned"):
        run_one(config, Trainer())
    assert job.status()["done"] == 0


def start_run_and_worker(job):
    """In this order, since a worker waits only so long for its scheduler."""
    job.settings["workers"]["launcher"] = "none"
    scheduler = job.start("run")
    wait_until(run_folder.RunFolder(job.run_folder).live_session)
    return scheduler, job.start("worker")


def test_a_worker_started_by_hand_that_wakes_after_an_overwrite_writes_nothing(job, faults):
    faults.set(poison="wait")
    scheduler, worker = start_run_and_worker(job)
    faults.waiting_worker()
    wait_until(lambda: job.status()["done"])
    worker.send_signal(signal.SIGSTOP)
    kill_tree(scheduler)
    faults.set(poison="")
    job.settings["model"]["activation"] = "sigmoid"
    (job.run_folder / ".workers.lock").unlink()  # as if its lock did not reach this host
    job.run(overwrite=True)
    replaced = job.stored()
    worker.send_signal(signal.SIGCONT)
    wait_until(lambda: worker.poll() is not None)
    assert (job.stored() == replaced).all()


def test_workers_started_by_hand_do_the_run_and_leave_at_its_end(job):
    scheduler, worker = start_run_and_worker(job)
    finish(scheduler)
    job.assert_exact()
    assert "The run has ended" in finish(worker)


def test_a_terminal_gets_a_progress_bar(job, faults):
    faults.set(delay=0.1)
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    line = [*COMMAND, "run", job.config, "--serial"]
    with subprocess.Popen(line, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), os.fdopen(ours, "rb", buffering=0) as screen:
            while True:
                shown += screen.read(4096)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "voxel/s", "s left", "Complete"))


@pytest.mark.parametrize("beats", [True, False])
def test_a_scheduler_on_another_host_counts_as_live_only_while_its_heart_beats(
    job, monkeypatch, beats
):
    monkeypatch.setattr(run_folder, "SILENCE_SECONDS", 2)
    job.settings["run_dir"] = "run"
    folder = run_folder.RunFolder(job.run_folder)
    folder.path.mkdir()
    elsewhere = run_folder.Session.of_this_process("blockpredict-a", "none")
    with Heartbeat(folder, elsewhere.model_copy(update={"host": "login2"})):
        if beats:
            assert "on login2" in job.cli("run", "--serial").err
            return
    folder.server_file.touch()
    job.run()
    job.assert_exact()


def test_a_worker_that_waits_for_others_leaves_at_a_signal(job, faults):
    scheduler, _ = faults.start_and_hold()
    idle = job.start("worker")

    def has_nothing_left():
        status = job.status()
        joined = [w for w in status["workers"] if w["name"].startswith("manual") and w["done"]]
        return joined and not joined[0]["holding"] and status["done"] + status["in_progress"] == 12

    wait_until(has_nothing_left)
    idle.terminate()
    finish(idle, 143)
    scheduler.terminate()
    finish(scheduler, 143)
    assert not (job.run_folder / "session.json").exists()


def test_a_block_that_breaks_its_workers_device_fails_alone(job, faults):
    job.settings["blocks"]["retries"] = 0
    faults.set(poison="break")
    with pytest.raises(blockpredict.IncompleteError, match=r"(?s)1 block.*block 1 .*device-side"):
        job.run(serial=False)
    assert job.status()["done"] == 11


def test_a_run_outlives_the_reader_of_its_output(job):
    with subprocess.Popen(
        [*COMMAND, "run", job.config, "--serial"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.close()
    assert process.returncode == 0
    job.assert_exact()


def test_strict_float32_holds_against_a_model_file_that_turns_tf32_on(job):
    (job.folder / "loose.py").write_text(
        "import torch\n"
        "torch.backends.cuda.matmul.allow_tf32 = True\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x + torch.backends.cuda.matmul.allow_tf32\n"
    )
    job.settings["model"] = {"factory": "loose.py:Net", "precision": "float32"}
    finish(job.start())
    assert job.stored().max() <= 1
