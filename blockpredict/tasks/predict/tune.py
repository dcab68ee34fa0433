"""Times real tiles of the user's volume, in each precision, with and without `compile`.

For a model with norms, it also compares the two values of `model.statistics`.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np
import psutil
import torch
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import Precision
from blockpredict.engine.build import build_predictor, describe_device
from blockpredict.engine.encoding import encode
from blockpredict.engine.inference import Inference
from blockpredict.engine.model_cache import CachedModel
from blockpredict.engine.predictor import Predictor
from blockpredict.engine.runners.tile_choice import TileChooser
from blockpredict.engine.torch_flags import computing
from blockpredict.errors import ModelError, describe
from blockpredict.geometry.blocks import Flags, Triple
from blockpredict.geometry.regridding import covering
from blockpredict.geometry.tiling import cheapest_tiling
from blockpredict.machine.devices import choose_device
from blockpredict.machine.process import release_freed_memory
from blockpredict.outputs.arrays import compressed_share
from blockpredict.tasks.predict.block_time import TILE_BYTES, planned_passes
from blockpredict.tasks.predict.calibration import calibrated_inference
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.other_statistics import (
    Difference,
    fixing_would_help,
    with_other_statistics,
)
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.sources import PredictSources
from blockpredict.tasks.sampling import centre_of_work, region_around

_FULL_PRECISIONS: list[Precision] = ["float32", "tf32"]
_PRECISIONS = list(dict.fromkeys([*_FULL_PRECISIONS, "float16", *get_args(Precision)]))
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
    error: Difference = field(default_factory=Difference)  # against float32
    set_up_seconds: float = 0
    problem: str | None = None


@dataclass(frozen=True)
class Fixing:
    """What `statistics: fixed` does in float32, against `tile`."""

    voxels_per_second: float
    times_as_fast: float
    change: Difference


class Tuner:
    """Runs the trials for one config on this machine's device, and picks the best."""

    def __init__(
        self,
        plan: PredictPlan,
        sources: PredictSources,
        masked: Flags,
        centre: Triple | None = None,
    ) -> None:
        self.plan, self._sources = plan, sources
        self.device = choose_device(plan.config.workers.device)
        self.device_name = describe_device(self.device)
        self._inference = inference_of(plan)
        self._calibrated: dict[bool, Inference] = {}  # by whether the precision is quantised
        model = sources.model.as_planned(plan.model)
        self._refusals = {each: model.why_not(*each) for each in _SETTINGS}
        self.voxels = math.prod(plan.shape) * plan.time_count * float(1 - masked.mean())
        self._centre = centre or centre_of_work(self.plan, sources, masked)
        self._reference: list[NDArray[Any]] = []
        self._roi = self._small_roi = region_around(self.plan, self._centre, _SMALL_SHAPE)
        self._small_seconds, self._room = math.inf, 0
        self.stored_bytes = 0.0

    def trials(self, with_compile: bool) -> Iterator[Trial]:
        """Time each setting. float32 comes first, as the others are compared with it."""
        ruled_out = set()
        for (precision, compiled), refusal in self._refusals.items():
            if not _has(self.device, precision) or (compiled and not with_compile):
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
            and trial.error.mean <= _USUAL_MEAN_ERROR * span
            and (trial.precision in _FULL_PRECISIONS or not exact)
        ]
        fastest = min(usable, key=self.seconds_for)
        if fastest.precision != "bfloat16":
            return fastest
        limit = _WORTH_BFLOAT16 * self.seconds_for(fastest)
        close = [t for t in usable if t.precision == "float16" and self.seconds_for(t) <= limit]
        return min(close, key=self.seconds_for, default=fastest)

    def seconds_for(self, trial: Trial) -> float:
        return trial.set_up_seconds + self.voxels / trial.voxels_per_second

    def fixing(self, own: Trial) -> Fixing | None:
        """Try the other `model.statistics`, if that matters. `own` is the trial of float32."""
        if not (self.plan.model.fixes_norms or fixing_would_help(self.plan, self._sources)):
            return None
        plan, sources = with_other_statistics(self.plan, self._sources)
        other = Tuner(plan, sources, np.zeros(len(plan.grid()), bool), self._centre)
        pairs = [(self, own), (other, other._trial("float32", False))]
        (fixed, its), (per_tile, theirs) = pairs if self.plan.model.fixes_norms else pairs[::-1]
        with computing("float32"):
            values = fixed._predictor("float32", False).predict(per_tile._roi)
        speed = its.voxels_per_second * fixed._saving_of_sweep()
        return Fixing(speed, speed / theirs.voxels_per_second, per_tile._difference(values))

    def _saving_of_sweep(self) -> float:
        """Return how many times more arithmetic a voxel of the timed tile takes than a sweep's."""
        if not self._inference.sweeps:
            return 1
        own = self._inference.on_model_grid
        timed = self._inference.computed_for(self._roi + self.plan.corner)
        tile = cheapest_tiling(
            own.tilers(), own.model.cost, Roi(own.roi.begin, timed.shape), self._room
        )
        memory = min(TILE_BYTES["cpu" if self.device == "cpu" else "gpu"])
        region, sweep = planned_passes(self.plan, memory, sweeps=True)
        return max(1, float(tile.flops / timed.size / (sweep.flops / region.size)))

    def _predictor(self, precision: Precision, compiled: bool) -> Predictor:
        if (is_quantised := precision.startswith("int")) not in self._calibrated:
            settings = self.plan.config.model.model_copy(update={"precision": precision})
            config = self.plan.config.model_copy(update={"model": settings})
            plan = self.plan.model_copy(update={"config": config})
            inference = calibrated_inference(plan, self._sources, 0, self.device)
            self._calibrated[is_quantised] = inference.in_float32
        plain = self._calibrated[is_quantised].with_settings(
            precision=precision, compile=compiled, sweep=False
        )
        loaded = self._sources.model_for(self.device, self.plan.model)
        model = CachedModel.load(plain, loaded, torch.device(self.device))
        model.network.trust.is_timed = True
        return build_predictor(plain, self._sources.inputs, None, model)

    def _difference(self, results: list[NDArray[Any]]) -> Difference:
        """Compare values of the timed region with float32's, inside the mask."""
        mask = self._sources.mask_on(self.plan)
        inside = mask.read(self._roi + self.plan.corner) if mask else np.False_
        kept = inside if inside.any() else slice(None)
        found, wanted = ([each[:, kept] for each in own] for own in (results, self._reference))
        return Difference.between(found, wanted, self.plan.outputs)

    def _trial(self, precision: Precision, compiled: bool) -> Trial:
        if compiled:
            torch.compiler.reset()  # after a few variants of one function it stops compiling
        with computing(precision), self._peak_memory() as peak:
            predictor = self._predictor(precision, compiled)
            if not self._reference:
                self._room = predictor.memory.voxels
                self._roi = self._one_tile(self._room)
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
        return Trial(
            precision,
            compiled,
            voxels_per_second=self._timed_voxels() / float(np.median(times)),
            peak_bytes=peak[0],
            error=self._difference(results),
            set_up_seconds=max(0, first - min(times)) if compiled else 0,
        )

    def _timed_voxels(self) -> float:
        """Return the voxels that the timed passes stand for. A block has fewer windows for each."""
        if self._inference.settings.overlap is None:
            return float(self._roi.size)
        own = self._inference.on_model_grid
        timed = replace(self._inference, roi=self._roi + self.plan.corner).on_model_grid.roi
        flops = cheapest_tiling(own.tilers(), own.model.cost, timed, self._room).flops
        region, planned = planned_passes(self.plan, max(TILE_BYTES["cpu"]), sweeps=False)
        return float(flops / planned.flops * region.size * self._inference.roi.size / own.roi.size)

    def _one_tile(self, room: int) -> Roi:
        """Return the region to time: the output of the largest tile of a real block."""
        plan, inference = self.plan, self._inference
        block = region_around(plan, self._centre, plan.block_shape) + inference.roi.begin
        if inference.settings.overlap is not None:  # a block of windows can take hours
            sides = (max(axis.min_size, _SMALL_SHAPE[0]) for axis in inference.planes.block_axes)
            return region_around(plan, self._centre, list(map(min, sides, block.shape)))
        if plan.model.inexact:
            return block - inference.roi.begin  # fixed tiles are small, and batched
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


def _has(device: str, precision: Precision) -> bool:
    """Whether a precision is one of its own on a kind of device."""
    if precision == "tf32":
        return device == "cuda"
    return device == "cpu" or not precision.startswith("int")


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
