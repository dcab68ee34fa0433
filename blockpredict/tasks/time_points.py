"""The time points of a job with `input.time: all`, or with a list of them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from funlib.geometry import Roi

from blockpredict.config import Config, key_of
from blockpredict.errors import ConfigError
from blockpredict.plans import Plan, TimePoint
from blockpredict.volumes.normalization import clipped_sample, resolve_normalization
from blockpredict.volumes.volume import Volume

if TYPE_CHECKING:
    from blockpredict.models.loaded import LoadedModel

_SAMPLE_BYTES = 256 << 20  # of one input, over all its time points


def plan_time_points(
    config: Config, volumes: Sequence[Volume], model: "LoadedModel", started: Plan | None
) -> tuple[TimePoint, ...]:
    """Return nothing for a job of one time point. A started run keeps its statistics."""
    times = _times(config, volumes)
    earlier = {point.times: point for point in started.time_points} if started else {}
    if started and [i.normalize for i in started.config.input] != [
        i.normalize for i in config.input
    ]:
        earlier = {}
    points = []
    for number, each in enumerate(times):
        now = [volume.at_time(time) for volume, time in zip(volumes, each, strict=True)]
        samples = tuple(
            tuple(volume.digests(sample_pieces(volume, number, len(times)))) for volume in now
        )
        point = earlier.get(each) or _measured(config, now, model, each)
        points.append(point.model_copy(update={"samples": samples}))
    return tuple(points)


def sample_pieces(volume: Volume, number: int, count: int) -> list[Roi]:
    """Return a time point's share of the volume's sample, which for a short series is all."""
    pieces = volume.sample_pieces()
    total = count * sum(piece.size for piece in pieces) * volume.voxel_bytes
    stride = min(math.ceil(total / _SAMPLE_BYTES), len(pieces))
    return pieces[number % stride :: stride]


def _measured(
    config: Config, volumes: Sequence[Volume], model: "LoadedModel", times: tuple[int, ...]
) -> TimePoint:
    normalizations = tuple(
        resolve_normalization(volume, setting.normalize, volume.key, model.normalizes)
        for volume, setting in zip(volumes, config.input, strict=True)
    )
    statistics = None
    if model.preprocessing and all(volume.is_written for volume in volumes):
        pairs = zip(volumes, config.input, strict=True)
        statistics = model.preprocessing.measure([clipped_sample(v, s.normalize) for v, s in pairs])
    return TimePoint(times=times, normalizations=normalizations, statistics=statistics, samples=())


def _times(config: Config, volumes: Sequence[Volume]) -> list[tuple[int, ...]]:
    """Return, for each time point of the output, that of each input."""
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
