"""Looking at the processes of a run that a test started."""

import psutil

from tests.launchers.fixtures import wait_until


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


def wait_until_gone(pids):
    wait_until(lambda: not any(map(is_alive, pids)))


def finish(process, code=0):
    """Waits for the command, checks its exit code and gives its output."""
    wait_until(lambda: process.poll() is not None, 120)
    ended, text = process.returncode, process.log.read_text()
    assert ended == code, text
    assert "Traceback" not in text or code == 1
    return text
