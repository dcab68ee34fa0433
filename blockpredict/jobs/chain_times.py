"""The time points that a step takes from an earlier step's time-lapse."""

from collections.abc import Callable

from blockpredict.config import VolumeConfig, key_of
from blockpredict.errors import ConfigError
from blockpredict.jobs.job import Job

# Which of the raw data's time points: "all", one, or a list. None if there is no time axis.
_Chosen = str | int | tuple[int, ...] | None


def follow_time_lapses(jobs: list[Job], writer_of: Callable[[VolumeConfig], Job | None]) -> None:
    """Give `time: all` to each input that is an earlier time-lapse, and has no `time`.

    `jobs` has each job after those that it reads.
    """
    written: dict[Job | None, _Chosen] = {}
    for job in jobs:
        config = job.config
        if config.mask and config.mask.time is None and written.get(writer_of(config.mask)):
            raise ConfigError(
                f"The mask of {job.name} is a time-lapse, but a job has one mask for all its time "
                "points. Set mask.time to one of them, or use for_each over `time`."
            )
        offered = [written.get(writer_of(setting)) for setting in config.input]
        chosen = [_chosen(i.time, each) for i, each in zip(config.input, offered, strict=True)]
        inputs = list(config.input)
        for index, setting in enumerate(config.input):
            if setting.time is None and offered[index]:
                if set(chosen) - {None, offered[index]}:
                    raise ConfigError(
                        f"{job.name} reads the time-lapse {setting.location}, and other time "
                        f"points of another input. Set {key_of('input', index, len(inputs))}.time "
                        "in that step: to `all`, a list or a number."
                    )
                inputs[index] = setting.model_copy(update={"time": "all"})
                job.config = config.model_copy(update={"input": tuple(inputs)})
        written[job] = next((each for each in chosen if isinstance(each, str | tuple)), None)


def _chosen(asked: _Chosen, offered: _Chosen) -> _Chosen:
    """Return the raw data's time points that an input stands for."""
    if offered and asked in (None, "all"):
        return offered
    if isinstance(offered, tuple) and isinstance(asked, tuple) and max(asked) < len(offered):
        return tuple(offered[point] for point in asked)
    return asked
