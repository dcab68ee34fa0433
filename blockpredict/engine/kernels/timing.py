"""Choosing the fastest way to do some work by timing, and remembering it for later runs."""

import contextlib
import functools
import platform
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import platformdirs
import torch
import xxhash
from torch import Tensor

Convolve = Callable[[Tensor], Tensor]

# A call with less arithmetic than this is too short to time, and runs directly.
_LEAST_FLOPS = 2e7
_ENOUGH_SECONDS, _MOST_REPEATS = 0.1, 3


class TimedAlgorithms:
    """Builds each algorithm when it is first needed, and keeps those that have won a timing."""

    def __init__(self, builders: Mapping[str, Callable[[], Convolve]], work: object) -> None:
        self._builders, self._work = builders, work  # `work` names the layer in the cache
        self._built: dict[str, Convolve] = {}
        self._chosen: dict[int, str] = {}  # by size class

    def for_call(self, flops: float, voxels: int, sample: Callable[[], Tensor]) -> Convolve:
        """Return the algorithm for a call of `flops`, as timed on a sample of about `voxels`."""
        if len(self._builders) == 1 or flops < _LEAST_FLOPS:
            return self._algorithm("direct")
        size_class = voxels.bit_length() // 2
        if size_class not in self._chosen:
            self._chosen[size_class] = self._choose(sample(), size_class)
            self._built = {n: f for n, f in self._built.items() if n in self._chosen.values()}
        return self._algorithm(self._chosen[size_class])

    def _algorithm(self, name: str) -> Convolve:
        if name not in self._built:
            self._built[name] = self._builders[name]()
        return self._built[name]

    def _choose(self, sample: Tensor, size_class: int) -> str:
        return fastest(
            repr((self._work, sample.dtype, size_class)),
            sample.device,
            self._builders,
            lambda name: seconds_for(lambda: self._algorithm(name)(sample), sample.device),
        )


def fastest(
    work: str, device: torch.device, names: Collection[str], cost: Callable[[str], float]
) -> str:
    """Return the name with the least `cost`, or the one chosen before for this work and device."""
    key = repr((work, sorted(names), _hardware(device), torch.__version__))
    path = cache_folder() / xxhash.xxh3_64_hexdigest(key.encode())
    # A cache that is read-only or half written only costs another timing.
    with contextlib.suppress(OSError, ValueError):
        if (name := path.read_text()) in names:
            return name
    name = min(names, key=cost)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    return name


def cache_folder() -> Path:
    return platformdirs.user_cache_path("blockpredict") / "kernels"


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    """Time `work`, after a first call that prepares its kernels."""

    def now() -> float:
        if device.type == "cpu":
            return time.thread_time()  # this leaves out what other programs take
        torch.cuda.synchronize(device)
        return time.perf_counter()

    work()
    times: list[float] = []
    while len(times) < _MOST_REPEATS and sum(times) < _ENOUGH_SECONDS:
        start = now()
        work()
        times.append(now() - start)
    return min(times)


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_processor()}, {torch.get_num_threads()} threads"


@functools.cache
def _processor() -> str:
    """Name the CPU's model, since the nodes of a cluster share one cache folder."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return f"{line} {torch.backends.cpu.get_cpu_capability()}"
    return platform.machine()
