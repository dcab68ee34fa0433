"""The time points of a job with `input.time: all`, or with a list of them."""

from collections.abc import Sequence

from blockpredict.config import Config, key_of
from blockpredict.errors import ConfigError
from blockpredict.plans import Plan, TimePoint
from blockpredict.volumes.volume import Volume


def input_times(config: Config, volumes: Sequence[Volume]) -> list[tuple[int, ...]]:
    """Return, for each time point of the output, that of each input. One time point gives []."""
    series: dict[int, Sequence[int]] = {}
    for index, (setting, volume) in enumerate(zip(config.input, volumes, strict=True)):
        if setting.time == "all":
            series[index] = range(volume.time_count)
        elif isinstance(setting.time, tuple):
            series[index] = setting.time
    counts = {key_of("input", index, len(volumes)): len(each) for index, each in series.items()}
    if len(set(counts.values())) > 1:
        shown = ", ".join(f"{key} has {count}" for key, count in counts.items())
        raise ConfigError(
            f"The inputs have different numbers of time points: {shown}. Give lists of one "
            "length as `time`, or one number for an input that stays the same."
        )
    return [
        tuple(series[i][point] if i in series else v.time for i, v in enumerate(volumes))
        for point in range(max(counts.values(), default=0))
    ]


def measured_points(config: Config, started: Plan | None) -> dict[tuple[int, ...], TimePoint]:
    """Return the time points of a started run that need no measuring, by their inputs' times."""
    asked = [setting.normalize for setting in config.input]
    if started is None or [setting.normalize for setting in started.config.input] != asked:
        return {}
    return {point.times: point for point in started.time_points}
