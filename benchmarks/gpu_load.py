"""How much of the time a GPU runs kernels, by nvidia-smi's samples."""

import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def sampled_load() -> Iterator[list[float]]:
    """Sample the first GPU's load, in 0..1. The yielded list is filled when the `with` ends."""
    samples: list[float] = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    # By UUID, since CUDA and nvidia-smi may number the GPUs differently.
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(["nvidia-smi", gpu, *query], stdout=log) as sampler:
            try:
                yield samples
            finally:
                sampler.terminate()
        log.seek(0)
        samples.extend(int(line) / 100 for line in log if line.strip().isdecimal())


def busy_shares(samples: list[float]) -> tuple[float, float] | None:
    """Return the GPU's mean load over the whole command, and from the first kernel to the last."""
    active = [index for index, load in enumerate(samples) if load]
    if not active:
        return None
    return statistics.fmean(samples), statistics.fmean(samples[active[0] : active[-1] + 1])
