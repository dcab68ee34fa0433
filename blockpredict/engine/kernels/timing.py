"""Choosing the fastest way to do some work on a GPU, by timing."""

import functools
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from blockpredict.engine.kernels.choices import fastest, run_choices
from blockpredict.engine.kernels.direct import Convolution, Convolve

# A call with less arithmetic than this is too short to time, and runs directly.
_LEAST_FLOPS = 2e7
_ENOUGH_SECONDS, _MOST_REPEATS = 0.05, 3


class TimedAlgorithms:
    """Runs a layer by the algorithm that was fastest on inputs of about that size."""

    def __init__(
        self, builders: Mapping[str, Callable[[], Convolve]], layer: Convolution, precision: str
    ) -> None:
        self._builders, self._layer, self._precision = builders, layer, precision
        self._built = functools.cache(lambda name: builders[name]())
        self._chosen: dict[tuple[object, int], str] = {}  # by run and size class

    def __call__(self, x: Tensor) -> Tensor:
        weight, voxels = self._layer.weight, x.numel() // x.shape[1]
        if 2 * weight.numel() * voxels < _LEAST_FLOPS:
            return self._built("direct")(x)

        def seconds(name: str) -> float:
            return seconds_for(functools.partial(self._builders[name](), x), x.device)

        key = run_choices.get(), voxels.bit_length() // 2
        if key not in self._chosen:
            work = repr((weight.shape, weight.dtype, self._precision, self._layer.settings, key[1]))
            self._chosen[key] = fastest(work, x.device, self._builders, seconds)
        return self._built(self._chosen[key])(x)


def seconds_for(work: Callable[[], object], device: torch.device) -> float:
    """Time `work`, after a first call that prepares its kernels."""

    def now() -> float:
        torch.cuda.synchronize(device)
        return time.perf_counter()

    work()
    times: list[float] = []
    while len(times) < _MOST_REPEATS and sum(times) < _ENOUGH_SECONDS:
        start = now()
        work()
        times.append(now() - start)
    return min(times)
