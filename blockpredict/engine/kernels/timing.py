"""Choosing the fastest way to do some work by timing."""

import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from blockpredict.engine.kernels.choices import fastest, run_choices
from blockpredict.engine.kernels.direct import Convolve

Builders = Mapping[str, Callable[[], Convolve]]  # by the algorithm's name
# What stands in for a call when it is timed: the same algorithms, and an input for them.
Trial = tuple[Builders, Tensor]

# A call with less arithmetic than this is too short to time, and runs directly.
_LEAST_FLOPS = 2e7
_ENOUGH_SECONDS, _MOST_REPEATS = 0.05, 3


class TimedAlgorithms:
    """Runs a layer by the algorithm that was fastest on inputs of about that size."""

    def __init__(self, builders: Builders, work: object, device: torch.device) -> None:
        self.builders, self._work, self._device = builders, work, device  # `work` names the layer
        self._built: dict[str, Convolve] = {}
        self._chosen: dict[int, str] = {}  # by size class
        self._run = run_choices.get()

    def for_call(self, flops: float, voxels: int, trial: Callable[[], Trial]) -> Convolve:
        """Return the algorithm for a call of `flops`, as timed on a trial of about `voxels`."""
        if self._run != run_choices.get():  # the model has gone on to another job
            self._run, self._chosen = run_choices.get(), {}
        name, size_class = "direct", voxels.bit_length() // 2
        if len(self.builders) > 1 and flops >= _LEAST_FLOPS:
            if size_class not in self._chosen:
                self._chosen[size_class] = self._choose(trial, size_class)
            name = self._chosen[size_class]
        if name not in self._built:
            self._built[name] = self.builders[name]()
        return self._built[name]

    def _choose(self, trial: Callable[[], Trial], size_class: int) -> str:
        def seconds(name: str) -> float:
            builders, sample = trial()
            convolve = builders[name]()
            return seconds_for(lambda: convolve(sample), self._device)

        return fastest(repr((self._work, size_class)), self._device, self.builders, seconds)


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
