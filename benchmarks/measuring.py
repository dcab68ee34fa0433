"""Times one contestant's whole command, and checks what it wrote."""

import contextlib
import itertools
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr

from benchmarks.contestants.assignment import CODEC
from benchmarks.entries import Entry, Script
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
    mean_difference: float
    gpu_busy: tuple[float, float] | None


class Runner:
    """Runs entries of one job. The first one's output is the reference for the rest."""

    def __init__(self, materials: Materials, folder: Path) -> None:
        self.materials, self._folder = materials, folder
        self._reference = folder / "reference"
        self._warm: set[tuple[str, ...]] = set()

    def run(self, entry: Entry) -> Result:
        # A new folder each time, or volara and blockpredict would find their blocks done.
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            output = folder / "output.zarr" / "prediction"
            if (warm_up := tuple(entry.warm_up())) not in self._warm:
                # Nobody pays for being the first to read their libraries from disk.
                self._call(entry, list(warm_up), folder)
                self._warm.add(warm_up)
            command = entry.command(self.materials, output)
            on_gpu = self.materials.job.device == "cuda"
            with sampled_load() if on_gpu else contextlib.nullcontext([]) as samples:
                start, cpu_start = time.perf_counter(), cpu_seconds_of_children()
                self._call(entry, command, folder)
                seconds = time.perf_counter() - start
                cpu_seconds = cpu_seconds_of_children() - cpu_start
            return Result(entry, seconds, cpu_seconds, *self._check(output), busy_shares(samples))

    def time_passes(self, entry: Script) -> tuple[float, float]:
        """Return the seconds of the entry's first forward pass, and of a later one."""
        command = entry.command(self.materials, self._folder, "timed_passes")
        first, later = map(float, self._call(entry, command, self._folder).split()[-2:])
        return first, later

    def _call(self, entry: Entry, command: list[str], folder: Path) -> str:
        # blockpredict keeps its fastest algorithms there. Each row's first run has to time them.
        cache = self._folder / f"cache-{entry.name}-{entry.variant}"
        environment = os.environ | entry.environment | {"XDG_CACHE_HOME": str(cache)}
        environment.pop("DAISY_CONTEXT", None)  # volara would connect to the server that it names
        if self.materials.job.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""  # volara takes any GPU that it sees
        done = subprocess.run(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        tail = done.stdout.decode(errors="replace")[-2000:]
        if done.returncode:
            raise ContestantError(f"exit code {done.returncode}\n{tail}")
        return tail

    def _check(self, output: Path) -> tuple[int, float]:
        """Return the largest and the mean difference from the reference."""
        job, array = self.materials.job, zarr.open_array(output, mode="r")
        codecs = [codec.get_config() for codec in array.compressors]
        found = array.shape, array.dtype.name, [{k: c.get(k) for k in CODEC} for c in codecs]
        wanted = (job.outputs, *job.shape), "uint8", [CODEC]
        if found != wanted:
            raise ContestantError(f"wrote {found}, not {wanted}")
        if not self._reference.exists():
            output.rename(self._reference)
            return 0, 0
        pieces = _differences(array, zarr.open_array(self._reference, mode="r"))
        largest, sums = zip(
            *((int(piece.max()), int(piece.sum())) for piece in pieces), strict=True
        )
        return max(largest), sum(sums) / array.size


def largest_difference(first: zarr.Array, second: zarr.Array) -> int:
    return max(int(piece.max()) for piece in _differences(first, second))


def _differences(first: zarr.Array, second: zarr.Array) -> Iterator[np.ndarray]:
    for corner in itertools.product(*(range(0, size, _PIECE) for size in first.shape)):
        box = tuple(slice(c, c + _PIECE) for c in corner)
        pair = first[box], second[box]
        yield np.maximum(*pair) - np.minimum(*pair)


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
