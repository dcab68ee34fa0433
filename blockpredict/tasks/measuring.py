"""Statistics that take a pass over a whole input: which passes a job needs, and what they give."""

import math
import time as clock
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar

from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import BlockGrid
from blockpredict.plans import CensusPlan, Plan, TimePoint
from blockpredict.volumes.normalization import clip_of, resolve_normalization
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.value_sample import ValueCensus

OwnPlan = TypeVar("OwnPlan", bound=Plan)
OwnSources = TypeVar("OwnSources", bound=Sources)
Count = dict[str, NDArray[Any]]  # what a census has found in one block

_MOST_BYTES_WHILE_PLANNING = 512 << 20
_THREADS, _REPORT_SECONDS = 4, 5.0


class Census(Protocol):
    """One pass over one time point of an input."""

    def count(self, block: Roi) -> Count: ...

    def join(self, counts: Iterable[Count]) -> Any:
        """Return the result, given the counts of all blocks in their order."""


class Measuring(Generic[OwnPlan, OwnSources]):
    """Measures what `input.normalize` asks for. A task that measures more has a subclass."""

    def __init__(self, plan: OwnPlan, sources: OwnSources, time: int = 0) -> None:
        self.plan, self.sources, self.time = plan, sources.at(plan, time), time

    def needed(self) -> Iterator[CensusPlan]:
        """Yield the passes to make. If one sample won't do, no statistic is left to a sample."""
        points = map(self.plan.normalizations, range(self.plan.time_count))
        if any(linear.is_provisional for each in points for linear in each):
            for number, volume in enumerate(self.sources.inputs):
                if self.takes_values_of(number):
                    shapes = {
                        "shape": volume.for_statistics.info.shape,
                        "block_shape": ValueCensus.block_shape(volume.for_statistics),
                    }
                    yield CensusPlan(input=number, kind="values", **shapes)

    def takes_values_of(self, number: int) -> bool:
        return self.plan.config.input[number].is_measured

    def census(self, planned: CensusPlan) -> Census:
        setting = self.plan.config.input[planned.input].normalize
        return ValueCensus(self.sources.inputs[planned.input].for_statistics, clip_of(setting))

    def point(self, results: Mapping[CensusPlan, Any]) -> TimePoint:
        """Return the time point with the statistics that the passes have found."""
        point = self.plan.point(self.time)
        linear = list(point.normalizations)
        for planned, values in results.items():
            volume, setting = (
                self.sources.inputs[planned.input],
                self.plan.config.input[planned.input],
            )
            if planned.kind == "values" and setting.is_measured:
                found = resolve_normalization(volume, setting.normalize, volume.key, values=values)
                linear[planned.input] = found
        settled = (each.model_copy(update={"is_provisional": False}) for each in linear)
        return point.model_copy(update={"normalizations": tuple(settled)})

    def measured(self, report: Callable[[str], None], without_workers: bool = False) -> OwnPlan:
        """Return the plan with its statistics if the input is small, or else with its `censuses`.

        `without_workers`, it also makes a pass for which no sample can stand in.
        """
        plan, inputs = self.plan, self.sources.inputs
        needed = tuple(self.needed()) if all(volume.is_written for volume in inputs) else ()
        size = sum(math.prod(each.shape) * inputs[each.input].voxel_bytes for each in needed)
        is_now = size * plan.time_count <= _MOST_BYTES_WHILE_PLANNING or (
            without_workers and any(each.kind != "values" for each in needed)
        )
        if not (needed and is_now):
            return plan.model_copy(update={"censuses": needed})
        points, progress = [], _Progress(report, plan.time_count * len(needed))
        for time in range(plan.time_count):
            now = type(self)(plan, self.sources, time)
            results = {each: _taken_here(now.census(each), each, progress) for each in needed}
            points.append(now.point(results))
        return plan.with_points(points)


class _Progress:
    """Reports now and then how far some passes are."""

    def __init__(self, report: Callable[[str], None], passes: int) -> None:
        self._report, self._passes, self._done = report, passes, 0.0
        self._reported = clock.monotonic()

    def add(self, share_of_pass: float) -> None:
        self._done += share_of_pass / self._passes
        if clock.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = clock.monotonic()
            self._report(f"Reading the input for its statistics: {self._done:.1%}")


def _taken_here(census: Census, planned: CensusPlan, progress: _Progress) -> Any:
    grid = BlockGrid(planned.shape, planned.block_shape)

    def counts() -> Iterator[Count]:
        with ThreadPoolExecutor(_THREADS) as pool:
            for first in range(0, len(grid), 4 * _THREADS):
                blocks = map(grid.roi, range(len(grid))[first : first + 4 * _THREADS])
                for count in pool.map(census.count, blocks):
                    progress.add(1 / len(grid))
                    yield count

    return census.join(counts())
