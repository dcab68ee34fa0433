"""Times real tiles of the user's volume, in each precision, with and without `compile`."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import Precision
from blockpredict.engine.build import build_predictor, describe_device
from blockpredict.engine.encoding import encode
from blockpredict.engine.model_cache import CachedModel
from blockpredict.engine.runners.tile_choice import TileChooser
from blockpredict.engine.torch_flags import computing
from blockpredict.errors import ModelError, describe
from blockpredict.geometry.blocks import Flags
from blockpredict.geometry.regridding import covering
from blockpredict.machine.devices import choose_device
from blockpredict.machine.process import release_freed_memory
from blockpredict.outputs.arrays import compressed_share
from blockpredict.tasks.predict.calibration import calibrated_inference
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.sources import PredictSources
from blockpredict.tasks.sampling import centre_of_work, region_around

_PRECISIONS: list[Precision] = ["float32", "tf32", "float16", "bfloat16"]
_SETTINGS = list(itertools.product(_PRECISIONS, [False, True]))  # with and without `compile`
_LEAST_SECONDS = 1.0
# A precision that the device only emulates can be a hundred times slower.
_HOPELESS, _SMALL_SHAPE = 5, (16, 32, 32)
_USUAL_MEAN_ERROR = 0.005  # of the range of the values
# bfloat16 has three bits fewer than float16, so it must be so many times faster to be chosen.
_WORTH_BFLOAT16 = 1.1


@dataclass(frozen=True)
class Trial:
    """The speed, memory and error of one setting, or the problem that stopped it."""

    precision: Precision
    compile: bool
    voxels_per_second: float = 0
    peak_bytes: float = 0
    largest_error: float = 0
    mean_error: float = 0
    set_up_seconds: float = 0
    problem: str | None = None


class Tuner:
    """Runs the trials for one config on this machine's device, and picks the best."""

    def __init__(self, plan: PredictPlan, sources: PredictSources, masked: Flags) -> None:
        self.plan, self._sources = plan, sources
        self.device = choose_device(plan.config.workers.device)
        self.device_name = describe_device(self.device)
        self._inference = calibrated_inference(plan, sources, 0, self.device)
        model = sources.model.as_planned(plan.model)
        self._refusals = {each: model.why_not(*each) for each in _SETTINGS}
        self.voxels = math.prod(plan.shape) * plan.time_count * float(1 - masked.mean())
        self._centre = centre_of_work(self.plan, sources, masked)
        self._reference: list[NDArray[Any]] = []
        self._roi = self._small_roi = region_around(self.plan, self._centre, _SMALL_SHAPE)
        self._small_seconds = math.inf
        self.stored_bytes = 0.0

    def trials(self, with_compile: bool) -> Iterator[Trial]:
        """Time each setting. float32 comes first, as the others are compared with it."""
        ruled_out = set()
        for (precision, compiled), refusal in self._refusals.items():
            is_same_as_float32 = precision == "tf32" and self.device != "cuda"
            if is_same_as_float32 or (compiled and not with_compile):
                continue
            if refusal:
                yield Trial(precision, compiled, problem=refusal)
            elif precision in ruled_out:
                yield Trial(precision, compiled, problem="not tried")
            else:
                try:
                    trial = self._trial(precision, compiled)
                except Exception as error:
                    if not self._reference:
                        raise ModelError(f"The model fails: {describe(error)}") from error
                    trial = Trial(precision, compiled, problem=describe(error))
                ruled_out |= {precision} if trial.problem else set()
                yield trial

    def best(self, trials: list[Trial], exact: bool) -> Trial:
        """Return the accurate enough trial that would finish the job first, compiling included."""
        span = max(float(np.ptp(values)) for values in self._reference) or 1
        usable = [
            trial
            for trial in trials
            if not trial.problem
            and trial.mean_error <= _USUAL_MEAN_ERROR * span
            and not (exact and trial.precision.endswith("16"))
        ]
        fastest = min(usable, key=self.seconds_for)
        if fastest.precision != "bfloat16":
            return fastest
        limit = _WORTH_BFLOAT16 * self.seconds_for(fastest)
        close = [t for t in usable if t.precision == "float16" and self.seconds_for(t) <= limit]
        return min(close, key=self.seconds_for, default=fastest)

    def seconds_for(self, trial: Trial) -> float:
        return trial.set_up_seconds + self.voxels / trial.voxels_per_second

    def _trial(self, precision: Precision, compiled: bool) -> Trial:
        plain = self._inference.in_float32.with_settings(
            precision=precision, compile=compiled, sweep=False
        )
        if compiled:
            torch.compiler.reset()  # after a few variants of one function it stops compiling
        with computing(precision), self._peak_memory() as peak:
            loaded = self._sources.model_for(self.device, self.plan.model)
            model = CachedModel.load(plain, loaded, torch.device(self.device))
            model.network.trust.is_timed = True
            predictor = build_predictor(plain, self._sources.inputs, None, model)
            if not self._reference:
                self._roi = self._one_tile(predictor.memory.voxels)
            # First, or a GPU might keep to the small tile's shape.
            block = predictor.read(self._roi)
            if not compiled:
                predictor.predict(self._small_roi)
                seconds = _timed(lambda: predictor.predict(self._small_roi))
                if self.device == "cpu" and seconds > _HOPELESS * self._small_seconds + 0.05:
                    slower = seconds / self._small_seconds
                    return Trial(precision, compiled, problem=f"{slower:.0f} times slower here")
                self._small_seconds = min(self._small_seconds, seconds)
            start = time.perf_counter()
            results = predictor.fetch(predictor.compute(block))
            first, times = time.perf_counter() - start, list[float]()
            while sum(times) < _LEAST_SECONDS:
                times.append(_timed(lambda: predictor.compute(block)))
        if not self._reference:
            self._reference = results
            self.stored_bytes = self._stored_bytes()
        errors = [np.abs(a - b) for a, b in zip(results, self._reference, strict=True)]
        return Trial(
            precision,
            compiled,
            voxels_per_second=self._roi.size / float(np.median(times)),
            peak_bytes=peak[0],
            largest_error=max(float(error.max()) for error in errors),
            mean_error=max(float(error.mean()) for error in errors),
            set_up_seconds=max(0, first - min(times)) if compiled else 0,
        )

    def _one_tile(self, room: int) -> Roi:
        """Return the region to time: the output of the largest tile of a real block."""
        plan, inference = self.plan, self._inference
        block = region_around(plan, self._centre, plan.block_shape) + inference.roi.begin
        if plan.model.inexact:
            return block - inference.roi.begin  # fixed tiles are small, and batched or blended
        chooser = TileChooser(inference.on_model_grid, on_cpu=self.device == "cpu")
        tiles = chooser.tiling(inference.computed_for(block), room).tiles
        largest = max((tile.keep for tile in tiles), key=lambda keep: keep.size)
        if inference.regridding:
            largest = covering(inference.regridding, largest).intersect(block)
        if inference.planes.transposes:  # a flat tile would be nearly all context on other planes
            side = round(largest.size ** (1 / 3))
            return region_around(plan, self._centre, [min(side, n) for n in block.shape])
        return largest - inference.roi.begin

    def _stored_bytes(self) -> float:
        total = 0.0
        rows = zip(self.plan.outputs, self._inference.outputs, self._reference, strict=True)
        for output, encoding, values in rows:
            stored = np.empty((encoding.channels, *values.shape[1:]), output.dtype)
            encode(torch.from_numpy(values), None, encoding, torch.from_numpy(stored))
            levels = sum(math.prod(level.shape) for level in self.plan.levels[: output.levels])
            share = compressed_share(stored, output) * levels / math.prod(self.plan.shape)
            total += self.voxels * output.voxel_bytes * share
        return total

    @contextmanager
    def _peak_memory(self) -> Iterator[list[float]]:
        """Measure the peak memory of the GPU, or else of the whole process."""
        peak, ended = [0.0], threading.Event()
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            yield peak
            peak[0] = torch.cuda.max_memory_allocated()
            return

        def watch() -> None:
            while not ended.wait(0.01):
                peak[0] = max(peak[0], psutil.Process().memory_info().rss)

        release_freed_memory()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield peak
        finally:
            ended.set()


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
