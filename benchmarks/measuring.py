"""Times one contestant's whole command, and checks what it wrote."""

import contextlib
import itertools
import os
import resource
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr

from benchmarks.contestants.assignment import CODEC
from benchmarks.entries import Entry
from benchmarks.gpu_load import busy_shares, sampled_load
from benchmarks.materials import Materials

_PIECE = 432  # edge of what is compared at once


class ContestantError(Exception):
    """A command failed, or wrote something other than it was asked to."""


@dataclass(frozen=True)
class Result:
    """The times of one entry, and how far its output is from the reference."""

    entry: Entry
    seconds: float
    cpu_seconds: float
    difference: int  # the largest from the reference, in uint8 levels
    gpu_busy: tuple[float, float] | None


class Runner:
    """Runs entries of one job. The first one's output is the reference for the rest."""

    def __init__(self, materials: Materials, folder: Path) -> None:
        self.materials, self._folder = materials, folder
        self._reference = folder / "reference"
        self._warm: set[str] = set()

    def run(self, entry: Entry) -> Result:
        # A new folder each time, or volara and blockpredict would find their blocks done.
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            output = folder / "output.zarr" / "prediction"
            if entry.name not in self._warm:
                # Nobody pays for being the first to read their libraries from disk.
                self._call(entry, entry.warm_up(), folder)
                self._warm.add(entry.name)
            command = entry.command(self.materials, output)
            on_gpu = self.materials.job.device == "cuda"
            with sampled_load() if on_gpu else contextlib.nullcontext([]) as samples:
                start, cpu_start = time.perf_counter(), cpu_seconds_of_children()
                self._call(entry, command, folder)
                seconds, cpu_seconds = (
                    time.perf_counter() - start,
                    cpu_seconds_of_children() - cpu_start,
                )
            return Result(entry, seconds, cpu_seconds, self._check(output), busy_shares(samples))

    def _call(self, entry: Entry, command: list[str], folder: Path) -> None:
        environment = os.environ | entry.environment
        environment.pop("DAISY_CONTEXT", None)  # volara would connect to the server that it names
        if self.materials.job.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""  # volara takes any GPU that it sees
        done = subprocess.run(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if done.returncode:
            tail = done.stdout.decode(errors="replace")[-2000:]
            raise ContestantError(f"exit code {done.returncode}\n{tail}")

    def _check(self, output: Path) -> int:
        job, array = self.materials.job, zarr.open_array(output, mode="r")
        codecs = [codec.get_config() for codec in array.compressors]
        found = array.shape, array.dtype.name, [{k: c.get(k) for k in CODEC} for c in codecs]
        wanted = (job.outputs, *job.shape), "uint8", [CODEC]
        if found != wanted:
            raise ContestantError(f"wrote {found}, not {wanted}")
        if not self._reference.exists():
            output.rename(self._reference)
            return 0
        return largest_difference(array, zarr.open_array(self._reference, mode="r"))


def largest_difference(first: zarr.Array, second: zarr.Array) -> int:
    corners = itertools.product(*(range(0, size, _PIECE) for size in first.shape))
    boxes = (tuple(slice(c, c + _PIECE) for c in corner) for corner in corners)
    return max(int(np.abs(first[box].astype(np.int64) - second[box]).max()) for box in boxes)


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
