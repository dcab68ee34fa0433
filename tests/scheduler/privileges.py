"""Tests that mount a disk or make a network namespace need root."""

import functools
import os
import shutil
import subprocess

import pytest


@functools.cache
def _may_unshare():
    if not shutil.which("unshare"):
        return False
    return (
        subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode == 0
    )


def require_root(program):
    if not (shutil.which(program) and _may_unshare()):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs root, and `{program}`")
