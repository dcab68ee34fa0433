"""What a measured volume takes from an earlier step that has it as an input."""

import functools
from collections.abc import Callable
from typing import Any

from blockpredict.config import InputConfig, MeasuredConfig, VolumeConfig
from blockpredict.jobs.job import Job


def describe_measured(jobs: list[Job], writer_of: Callable[[VolumeConfig], Job | None]) -> None:
    """Give such a volume that input's axes and place, and the time points that reach the job.

    `jobs` has each job after those that it reads.
    """
    behind: dict[Job | None, list[InputConfig]] = {}  # the inputs that each job stems from
    for job in jobs:
        config = job.config
        earlier = [
            each.model_copy(update={"time": _chosen(own.time, each.time)})
            for own in config.input
            for each in behind.get(writer_of(own), [])
        ]
        behind[job] = [*config.input, *earlier]
        if earlier and config.measured:
            described = functools.partial(_described, behind[job])
            outputs = tuple(output.with_measured(described) for output in config.output)
            job.config = config.model_copy(update={"output": outputs})


def _described(inputs: list[InputConfig], volume: MeasuredConfig) -> MeasuredConfig:
    times = (each.time for each in [volume, *inputs] if each.location == volume.location)
    time = next((each for each in times if each is not None), None)
    return volume.described_by(inputs).model_copy(update={"time": time})


def _chosen(asked: Any, offered: Any) -> Any:
    """Return the time points of an earlier input that a step takes through that job's output."""
    if asked in (None, "all") or not isinstance(offered, str | tuple):
        return offered
    if isinstance(offered, str):
        return asked
    own = dict(enumerate(offered))  # opening the input refuses any other
    return tuple(own.get(n, 0) for n in asked) if isinstance(asked, tuple) else own.get(asked, 0)
