"""The linear map from raw values to the model's input, computed once for the whole volume."""

import math
from typing import Literal

import numpy as np

from blockpredict.config import NormalizeConfig
from blockpredict.config.quantities import format_list
from blockpredict.errors import VolumeError
from blockpredict.geometry.distribution import AGREEMENT, Distribution
from blockpredict.geometry.volume_info import Normalization
from blockpredict.volumes.value_sample import ValueSample
from blockpredict.volumes.volume import Volume

Setting = NormalizeConfig | Literal["zscore", "none"] | None


def is_measured(setting: Setting) -> bool:
    """Whether a `normalize` setting needs statistics of the whole volume."""
    return setting == "zscore" or (
        isinstance(setting, NormalizeConfig) and bool(setting.percentiles)
    )


def is_mapped(setting: Setting) -> bool:
    """Whether a `normalize` setting asks for more than clipping."""
    return not setting.only_clips if isinstance(setting, NormalizeConfig) else setting == "zscore"


def resolve_normalization(
    volume: Volume,
    setting: Setting,
    key: str,
    keep_raw: bool = False,
    values: ValueSample | None = None,
) -> Normalization:
    """Turn an input's `normalize` setting into a scale and a shift for each channel.

    `keep_raw` is for a model with its own preprocessing: values are at most clipped. Statistics
    are of `values`, or else of a sample.
    """
    linear = volume.own_normalization()
    if linear is None and is_measured(setting) and not keep_raw and volume.is_written:
        values = values or ValueSample.of(volume.for_statistics, clip_of(setting))
        linear = _from_statistics(values, setting, key)
    linear = linear or _linear_map(volume, "none" if keep_raw else setting, key)
    return with_clip(linear, clip_of(setting))


def with_clip(linear: Normalization, clip: tuple[float, float] | None) -> Normalization:
    if clip:
        description = f"clipped to {format_list(clip)}, then {linear.description}"
        return linear.model_copy(update={"clip": clip, "description": description})
    return linear


def clip_of(setting: Setting) -> tuple[float, float] | None:
    return setting.clip if isinstance(setting, NormalizeConfig) else None


def _linear_map(volume: Volume, setting: Setting, key: str) -> Normalization:
    if is_measured(setting):
        return _uniform(volume, 1.0, 0.0, "by statistics, once the input is written")
    if isinstance(setting, NormalizeConfig) and not setting.only_clips:
        if setting.from_ and setting.to:
            return _from_ranges(volume, setting.from_, setting.to)
        return _from_mean_and_std(volume, setting, key)
    dtype = np.dtype(volume.info.as_read.dtype)  # resampling makes floats of any type
    if setting == "none" or dtype.kind in "fb":
        return _uniform(volume, 1.0, 0.0, "none")
    limits = np.iinfo(dtype)
    if dtype.kind == "u":
        return _from_ranges(volume, (0, limits.max), (0, 1))
    raise VolumeError(
        f"{key} holds {dtype}, and signed integers have no usual range. Set {key}.normalize "
        f"as in training: {{from: [{limits.min}, {limits.max}], to: [-1, 1]}}, zscore or none."
    )


def _uniform(volume: Volume, scale: float, shift: float, description: str) -> Normalization:
    count = volume.info.channels
    return Normalization(scale=(scale,) * count, shift=(shift,) * count, description=description)


def _from_ranges(
    volume: Volume, source: tuple[float, float], target: tuple[float, float]
) -> Normalization:
    scale = (target[1] - target[0]) / (source[1] - source[0])
    description = f"{format_list(source)} to {format_list(target)}"
    return _uniform(volume, scale, target[0] - source[0] * scale, description)


def _from_mean_and_std(volume: Volume, setting: NormalizeConfig, key: str) -> Normalization:
    count, each, shown = volume.info.channels, {}, []
    for name in ("mean", "std"):
        given = getattr(setting, name)
        is_list = isinstance(given, tuple)
        if is_list and len(given) != count:
            raise VolumeError(
                f"{key}.normalize.{name} has {len(given)} numbers, but {key} has {count} "
                "channel(s). Give one number, or one for each channel that is fed."
            )
        each[name] = given if is_list else (given,) * count
        shown.append(f"{name} {format_list(given) if is_list else format(given, 'g')}")
    return Normalization(
        scale=tuple(1 / std for std in each["std"]),
        shift=tuple(-mean / std for mean, std in zip(each["mean"], each["std"], strict=True)),
        description=", ".join(shown),
    )


def _from_statistics(sample: ValueSample, setting: Setting, key: str) -> Normalization:
    """The result is provisional if the two halves of a sample disagree on it."""
    ranks = setting.percentiles if isinstance(setting, NormalizeConfig) else None
    name = f"percentiles {format_list(ranks)}" if ranks else "zscore"
    ends = np.array([_ends(values, ranks) for values in sample.whole])
    zeros, widths = ends.T
    is_provisional = False
    if sample.halves:
        one, other = ([_ends(values, ranks) for values in half] for half in sample.halves)
        apart = np.subtract(one, other)
        apart = np.abs([*apart.T, apart.sum(1) if ranks else apart[:, 0]]).max(0)
        is_provisional = not ((widths > 0) & (apart <= AGREEMENT * widths)).all()
        zeros, widths = np.nan_to_num(zeros), np.where(widths > 0, widths, 1)
    for channel in np.flatnonzero(~(widths > 0)).tolist():
        where = key if len(ends) == 1 else f"Channel {channel} of {key}"
        raise _no_statistics(sample.whole[channel], zeros[channel], where, name, key)
    found = "; ".join(
        f"[{zero:g}, {zero + width:g}] to [0, 1]" if ranks else f"mean {zero:g}, std {width:g}"
        for zero, width in zip(zeros, widths, strict=True)
    )
    scope = "a fixed sample" if sample.halves else "the whole volume"
    return Normalization(
        scale=tuple((1 / widths).tolist()),
        shift=tuple((-zeros / widths).tolist()),
        description=f"{name} of the whole volume, which a sample puts near: {found}"
        if is_provisional
        else f"{name} of {scope}: {found}",
        is_provisional=is_provisional,
    )


def _ends(values: Distribution, ranks: tuple[float, float] | None) -> tuple[float, float]:
    """Return the value that becomes 0, and the width that becomes 1."""
    if not len(values.values):
        return math.nan, math.nan
    if ranks:
        low, high = values.percentiles(ranks)
        return low, high - low
    return values.mean(), values.std() * (values.values.min() != values.values.max())


def _no_statistics(
    values: Distribution, zero: float, where: str, name: str, key: str
) -> VolumeError:
    fix = f"Check the data, or set {key}.normalize to fixed values."
    if not len(values.values):
        return VolumeError(f"{where} has no finite value in the whole volume. {fix}")
    if values.values.min() == values.values.max():
        return VolumeError(
            f"{where} is constant ({zero:g}) in the whole volume, so it has no {name}. {fix}"
        )
    return VolumeError(f"{where} is {zero:g} at both {name}. Set {key}.normalize to wider ones.")
