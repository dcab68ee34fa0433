"""What a preview takes from earlier steps: their raw input, and results that are not stored yet."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.config import Config
from blockpredict.errors import RefusedError
from blockpredict.jobs.chain import config_of
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.effort import GLANCING
from blockpredict.jobs.from_output import config_of_output
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.outlook import ChangesOfJobs
from blockpredict.outputs.expected import expected_arrays
from blockpredict.plans import Plan
from blockpredict.tasks.task import task_named
from blockpredict.volumes.opening import open_volume
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.stored import Slices, StoredArray, shape_of
from blockpredict.volumes.volume import Volume


class EarlierSteps(ExitStack):
    """Opens a job's sources and makes its plan. Leaving the `with` closes them."""

    def __init__(self, jobs: Jobs, job: Job) -> None:
        super().__init__()
        self._jobs, self._job, self._is_planned = jobs, job, False
        self._writers: dict[str, Config] = {}  # of the arrays that are computed as they are read

    def planned(self) -> tuple[Plan, Sources]:
        """A segmentation reads what an unfinished or outdated model before it would write."""
        jobs, job, expected = self._jobs, self._job, dict[str, StoredArray]()
        search = ChangesOfJobs(jobs, GLANCING)
        for earlier in job.earlier if job.config.segment else ():
            if task_named(earlier.config.task).is_local and not search.is_complete(earlier):
                expected |= self._computed(earlier)
        sources = self.enter_context(closing(jobs.sources(job, config_of(jobs, job), expected)))
        plan = Drafts(sources).for_new_run(without_workers=True)
        if plan.statistics(0) and not sources.inputs[0].is_written:
            raise RefusedError("input.normalize takes statistics of a whole earlier output.")
        self._is_planned = True
        return plan, sources

    def raw_behind(self, volume: Volume) -> Volume | None:
        """Open the raw data from which an output stems, if it is still there."""
        found, seen = None, set()
        try:
            while volume.info.run_id and (location := volume.info.location) not in seen:
                seen.add(location)
                setting = (self._writers.get(location) or config_of_output(location)).input[0]
                asked = volume.time if setting.time == "all" else setting.time or 0
                time = asked[volume.time] if isinstance(asked, tuple) else asked
                volume = found = self.enter_context(open_volume(setting, "input")).at_time(time)
        except RefusedError:
            return None
        return found

    def _computed(self, job: Job) -> dict[str, StoredArray]:
        sources = self.enter_context(closing(self._jobs.sources(job, config_of(self._jobs, job))))
        plan = Drafts(sources).for_new_run(without_workers=True)

        @functools.cache
        def opened(time: int) -> Callable[[Roi], list[NDArray[Any]]]:
            return self.enter_context(task_named(plan.task).computing(plan, sources, time))

        @functools.lru_cache(1)  # of an image, a preview reads the same box twice
        def computed(time: int, begin: tuple[int, ...], end: tuple[int, ...]) -> list[NDArray[Any]]:
            return opened(time)(Roi(begin, Coordinate(end) - Coordinate(begin)))

        def read(number: int, box: Slices) -> NDArray[Any]:
            if not self._is_planned:  # the samples of a plan would take longer than the preview
                raise RefusedError(f"{job.name} has not run.")
            begin, end = zip(
                *[(0, 1), *((s.start, s.stop) for s in box[-plan.ndim :])][-3:], strict=True
            )
            values = computed(box[0].start if plan.time_points else 0, begin, end)[number]
            values = values if plan.outputs[number].is_labels else values[box[-plan.ndim - 1]]
            return values.reshape(shape_of(box)).copy()

        arrays = expected_arrays(plan)
        for number, output in enumerate(plan.outputs):
            for path in (output.blocks_path, output.array_path()):
                arrays[path] = replace(arrays[path], read=functools.partial(read, number))
        self._writers |= dict.fromkeys(arrays, plan.config)
        return arrays
