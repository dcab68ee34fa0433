"""Workers as processes on this machine."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterator

import psutil

from blockpredict.config import ModelConfig
from blockpredict.errors import LauncherError
from blockpredict.launchers.base import AllocationSpec, AllocationStatus, Launcher, cause_of_exit
from blockpredict.machine.devices import job_count, usable_cores

_GRACE_SECONDS = 1.0
_INTERRUPTING_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGHUP}


class LocalLauncher(Launcher):
    """Runs each allocation as a child process.

    A process imports what takes long, then waits for its assignment, which is one line on stdin.
    It exits when stdin is closed.
    """

    is_remote = False

    def __init__(self, spec: AllocationSpec) -> None:
        super().__init__(spec)
        self._standing_by: list[subprocess.Popen[bytes]] = []
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    @contextlib.contextmanager
    def prestart(self, model: ModelConfig | None) -> Iterator[None]:
        try:
            self._stand_by(model)
            yield
        finally:
            while self._standing_by:
                self._reap(self._standing_by.pop())

    def _stand_by(self, model: ModelConfig | None) -> None:
        """Start processes ahead of their assignments.

        With `model` they import torch meanwhile, and the first loads it. The others might put it on
        the first one's GPU.
        """
        self._standing_by.append(self._spawn())  # first, since counting GPUs imports torch
        if model:
            _send(self._standing_by[0], model=model.model_dump_json())
        while len(self._standing_by) < min(job_count(self._spec.workers), usable_cores()):
            self._standing_by.append(self._spawn())
            if model:
                _send(self._standing_by[-1], model=None)

    def submit(self, label: str, slot: int) -> str:
        try:
            process = self._standing_by.pop(0) if self._standing_by else self._spawn()
            self._processes[str(process.pid)] = process
            _send(process, label=label, slot=slot, log=str(self._spec.log_of(label)))
        except OSError as error:
            raise LauncherError(f"Can't start a worker process: {error.strerror}.") from error
        return str(process.pid)

    def poll(self, ids: Collection[str]) -> dict[str, AllocationStatus]:
        statuses = {i: _status(self._processes[i].poll()) for i in ids if i in self._processes}
        for pid, status in statuses.items():
            if status.state == "ended":
                self._reap(self._processes.pop(pid))
        return statuses

    def cancel(self, ids: Collection[str]) -> None:
        processes = []
        for pid in ids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(int(pid))
                if pid in self._processes or self._is_ours(process):
                    processes += [process, *process.children(recursive=True)]
                    process.terminate()
        _, alive = psutil.wait_procs(processes, _GRACE_SECONDS)
        for process in alive:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for pid in ids:
            if pid in self._processes:
                self._reap(self._processes.pop(pid))

    def find(self) -> list[str]:
        return [str(process.pid) for process in psutil.process_iter() if self._is_ours(process)]

    def _is_ours(self, process: psutil.Process) -> bool:
        """Whether the process is this user's worker for this run, judging by its command line."""
        try:
            same_user = process.uids().real == os.getuid()
            return same_user and process.cmdline()[3:5] == list(self._spec.command[3:5])
        except psutil.Error:
            return False

    def _spawn(self) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            self._spec.command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the scheduler, which then ends its workers
        )

    @staticmethod
    def _reap(process: "subprocess.Popen[bytes]") -> None:
        process.kill()
        process.wait()
        assert process.stdin
        process.stdin.close()


def _send(process: "subprocess.Popen[bytes]", **order: object) -> None:
    sys_path = [entry or os.getcwd() for entry in map(str, sys.path)]  # noqa: PTH109
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # `poll` reports its death
        process.stdin.write(f"{json.dumps(order | {'sys_path': sys_path})}\n".encode())


def _status(code: int | None) -> AllocationStatus:
    if code is None:
        return AllocationStatus("running")
    if code >= 0:
        return AllocationStatus("ended", f"exit code {code}", cause_of_exit(code))
    reason = f"killed by signal {-code} ({signal.strsignal(-code)})"
    cause = "preempted" if -code in _INTERRUPTING_SIGNALS else cause_of_exit(code)
    return AllocationStatus("ended", reason, cause)
