"""The `slurm` and `lsf` fixtures. A test that takes `slurm` gets the marker of that name."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import pytest

from blockpredict.machine.devices import usable_cores
from tests.launchers import lsf_stand_in

Found = TypeVar("Found")


def wait_until(condition: Callable[[], Found], seconds: float = 60) -> Found:
    """The condition's first true value. The limit only keeps a broken test from hanging.

    It counts seconds of a free core: a worker that imports torch in 3 s alone takes as many
    times longer as there are processes for each core.
    """
    spent, pause = 0.0, 0.02
    while not (found := condition()):
        assert spent < seconds, f"still false after {seconds} s: {condition}"
        time.sleep(pause)
        spent += pause / max(1, os.getloadavg()[0] / usable_cores())
        pause = min(1.2 * pause, 0.2)  # asking takes time from what is waited for
    return found


def install_program(folder: Path, name: str, body: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "slurm" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slurm)


class Slurm:
    """A real cluster, which other tests may be using too: so jobs are listed by name."""

    def live_jobs(self, name: str) -> list[str]:
        return self.run("squeue", "--me", "--noheader", "--format=%A", f"--name={name}").split()

    def run(self, *command: str) -> str:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
        return reply.stdout


def _why_slurm_is_unusable() -> str | None:
    if not shutil.which("scontrol"):
        return "SLURM is not installed (Debian: slurm-wlm and munge)"
    # Never the default cluster: on a login node that would be a real one.
    if not Path(os.environ.get("SLURM_CONF", "")).is_file():
        return "SLURM_CONF names no file"
    try:
        Slurm().run("sinfo")
    except subprocess.SubprocessError:
        return "the cluster that SLURM_CONF names does not answer"
    return None


@pytest.fixture(scope="session")
def slurm() -> Slurm:
    if problem := _why_slurm_is_unusable():
        message = f'{problem}; as root, start one with: eval "$(tests/slurm-sandbox.sh start)"'
        if os.environ.get("CI") == "true":
            pytest.fail(message, pytrace=False)
        pytest.skip(message)
    return Slurm()


class Lsf:
    """The controls of the mock LSF. Its queues are normal, short and gpu."""

    def __init__(self, state: Path) -> None:
        self._state = state

    def jobs(self) -> dict[str, dict]:
        """All jobs so far: `job_name`, `stat`, bsub's `arguments` and, once started, `pid`."""
        return lsf_stand_in.read_jobs(self._state)

    def live_jobs(self, name: str | None = None) -> list[str]:
        return [
            job_id
            for job_id, job in self.jobs().items()
            if lsf_stand_in.is_live(job) and name in (None, job["job_name"])
        ]

    def hold(self, on: bool = True) -> None:
        """Keep the jobs that have not started pending, until `hold(False)`."""
        self._switch("hold", on)

    def hide_jobs(self, on: bool = True) -> None:
        """Make bjobs know of no job, as just after they were submitted."""
        self._switch("hide", on)

    def stall_submits(self, on: bool = True) -> None:
        """Make bsub create its job and then hang."""
        self._switch("stall", on)

    def fail_polls(self, count: int) -> None:
        """Make the next `count` calls of bjobs fail."""
        for number in range(count):
            (self._state / f"fail-{number}").touch()

    def end(self, job_id: str, reason: str) -> None:
        """Signal the job as LSF does for that `TERM_*` reason, and wait until it has ended."""
        lsf_stand_in.request_end(self._state, job_id, reason)
        wait_until(lambda: job_id not in self.live_jobs())

    def _switch(self, name: str, on: bool) -> None:
        if on:
            (self._state / name).touch()
        else:
            (self._state / name).unlink(missing_ok=True)


@pytest.fixture
def lsf(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Lsf]:
    state = tmp_path / "lsf"
    stand_in = shlex.join([sys.executable, "-IS", lsf_stand_in.__file__, str(state)])
    for program in ("bsub", "bjobs", "bkill"):
        install_program(state / "bin", program, f'exec {stand_in} {program} "$@"')
    monkeypatch.setenv("PATH", str(state / "bin"), prepend=os.pathsep)
    cluster = Lsf(state)
    yield cluster
    cluster.stall_submits(False)
    for job_id in cluster.live_jobs():
        cluster.end(job_id, "TERM_FORCE_ADMIN")
