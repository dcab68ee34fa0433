"""Runs the other tests of this folder on simulated GPUs, where there is no real one.

They get a process of their own, since the simulator changes torch for good.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the tests run on the GPU itself"),
]


@pytest.mark.parametrize("file", ["test_cuda.py", "test_faults.py", "test_algorithms.py"])
def test_on_simulated_gpus(file, tmp_path, monkeypatch):
    usable = sys.platform == "linux" and shutil.which("g++") and not torch.version.cuda
    if not (usable or os.environ.get("CI")):
        pytest.skip("needs a CUDA device, or Linux with g++ and torch's CPU build")
    monkeypatch.setenv("PYTHONPATH", str(HERE / "simulator"), prepend=os.pathsep)
    monkeypatch.setenv("SIM_GPUS", "2")
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tests'}"]
    # The simulator has no torch.compile.
    command = [sys.executable, "-m", "pytest", *options, "-k", "not test_compile", HERE / file]
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout, done.stdout
