"""Runs a command in a fork that dies just before a chosen change to its files."""

import itertools
import multiprocessing
import os
import sys
from pathlib import Path

from hypothesis import strategies as st

from blockpredict.cli import invoke

KILLED = 137
_SYNCS_AND_WRITES = ("fsync", "fdatasync", "pwrite", "write")
_REMOVALS = ("os.remove", "os.rmdir", "os.truncate")
# What to count, and about how many of them a run has. The rarer kinds reach a run's start and end.
_KINDS = {"write": 60, "os.rename": 20, "removal": 12, "os.mkdir": 20, "open": 60}

kill_points = st.sampled_from(list(_KINDS)).flatmap(
    lambda kind: st.tuples(st.just(kind), st.sampled_from(range(_KINDS[kind])))
)


def run_until(point, arguments, log):
    """Return the exit code, which is `KILLED` unless the command ended before that point."""
    # tensorstore can't be used in a fork of a process that has used it, as this one has.
    context = multiprocessing.get_context("forkserver")
    packages = ("blockpredict.", "torch.", "scipy.", "numba.", __name__)
    context.set_forkserver_preload([name for name in sys.modules if name.startswith(packages)])
    process = context.Process(target=_run_until, args=(point, arguments, log))
    process.start()
    process.join()
    return process.exitcode


def _run_until(point, arguments, log):
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    folder, counter = str(Path(arguments[1]).parent), itertools.count()

    def count(kind):
        if kind == point[0] and next(counter) == point[1]:
            os._exit(KILLED)

    def audit(event, details):
        if event in _REMOVALS:  # often by a name relative to an open folder
            count("removal")
        elif event in _KINDS and folder in str(details[0]):
            is_read = event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR)
            count("read" if is_read else event)

    def counted(function):
        return lambda *args: count("write") or function(*args)

    for name in _SYNCS_AND_WRITES:
        if hasattr(os, name):
            setattr(os, name, counted(getattr(os, name)))
    sys.addaudithook(audit)
    os._exit(invoke(arguments))
