"""The linear map from raw values to the model's input, computed once for the whole volume."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import NormalizeConfig
from blockpredict.config.quantities import format_list
from blockpredict.errors import VolumeError, describe
from blockpredict.geometry.volume_info import Normalization
from blockpredict.volumes.sampling import covering_boxes, grown, spread_boxes
from blockpredict.volumes.volume import Volume

Setting = NormalizeConfig | Literal["zscore", "none"] | None

_MAX_VALUES = 1 << 25  # kept in memory, over all channels
_DECODED_BYTES = 512 << 20
_FETCHED_BYTES = 64 << 20
_MIN_BOXES, _MAX_BOXES = 8, 1024
_MAX_BOX_BYTES = 16 << 20


def is_measured(setting: Setting) -> bool:
    """Whether a `normalize` setting needs statistics of the whole volume."""
    return setting == "zscore" or (
        isinstance(setting, NormalizeConfig) and bool(setting.percentiles)
    )


def is_mapped(setting: Setting) -> bool:
    """Whether a `normalize` setting asks for more than clipping."""
    return not setting.only_clips if isinstance(setting, NormalizeConfig) else setting == "zscore"


def resolve_normalization(
    volume: Volume, setting: Setting, key: str, keep_raw: bool = False
) -> Normalization:
    """Turn an input's `normalize` setting into a scale and a shift for each channel.

    `keep_raw` is for a model with its own preprocessing: values are at most clipped.
    """
    linear = volume.own_normalization() or _linear_map(volume, "none" if keep_raw else setting, key)
    return with_clip(linear, _clip_of(setting))


def with_clip(linear: Normalization, clip: tuple[float, float] | None) -> Normalization:
    if clip:
        description = f"clipped to {format_list(clip)}, then {linear.description}"
        return linear.model_copy(update={"clip": clip, "description": description})
    return linear


def clipped_sample(volume: Volume, setting: Setting, skip_unreadable: bool = True) -> np.ndarray:
    """Return `sample_voxels`, within the setting's `clip`."""
    voxels, clip = sample_voxels(volume, skip_unreadable), _clip_of(setting)
    return voxels.astype(np.result_type(voxels, np.float32)).clip(*clip) if clip else voxels


def _clip_of(setting: Setting) -> tuple[float, float] | None:
    return setting.clip if isinstance(setting, NormalizeConfig) else None


def _linear_map(volume: Volume, setting: Setting, key: str) -> Normalization:
    if is_measured(setting) and not volume.is_written:
        return _uniform(volume, 1.0, 0.0, "by statistics, once the input is written")
    if is_measured(setting):
        return _from_statistics(volume, setting, key)
    if isinstance(setting, NormalizeConfig) and not setting.only_clips:
        if setting.from_ and setting.to:
            return _from_ranges(volume, setting.from_, setting.to)
        return _from_mean_and_std(volume, setting, key)
    dtype = np.dtype(volume.facts.as_read.dtype)  # resampling makes floats of any type
    if setting == "none" or dtype.kind in "fb":
        return _uniform(volume, 1.0, 0.0, "none")
    limits = np.iinfo(dtype)
    if dtype.kind == "u":
        return _from_ranges(volume, (0, limits.max), (0, 1))
    raise VolumeError(
        f"{key} holds {dtype}, and signed integers have no usual range. Set {key}.normalize "
        f"as in training: {{from: [{limits.min}, {limits.max}], to: [-1, 1]}}, zscore or none."
    )


def sample_voxels(volume: Volume, skip_unreadable: bool = True) -> np.ndarray:
    """Return raw values as (channels, count): all of a small volume, or a fixed sample."""
    boxes = _boxes(volume)
    values = sum(box.size for box in boxes) * volume.facts.channels
    stride = -(-values // _MAX_VALUES)

    def read_subsampled(box: Roi) -> np.ndarray:
        try:
            voxels = volume.read(box).reshape(volume.facts.channels, -1)
        except Exception as error:
            if skip_unreadable:
                return np.empty((volume.facts.channels, 0), volume.dtype)
            raise VolumeError(
                f"{volume.key}: the voxels {box} can't be read for its statistics: "
                f"{describe(error)}\nRepair them, or set {volume.key}.normalize to fixed values."
            ) from error
        # A stride that shared a factor with the rows would sample only some columns.
        step = next(s for s in range(stride, stride + 64) if math.gcd(s, box.shape[2]) == 1)
        return voxels[:, ::step].copy()

    with ThreadPoolExecutor(8) as pool:
        return np.concatenate(list(pool.map(read_subsampled, boxes)), axis=1)


def sample_scope(volume: Volume) -> str:
    """Say what `sample_voxels` covers."""
    return "the whole volume" if _is_small(volume) else "a fixed sample"


def _is_small(volume: Volume) -> bool:
    return math.prod(volume.facts.shape) * volume.facts.channels <= _MAX_VALUES


def _boxes(volume: Volume) -> list[Roi]:
    shape, chunk = volume.facts.shape, volume.facts.chunk_shape
    if _is_small(volume):
        return covering_boxes(shape, chunk, 64)
    budget = _FETCHED_BYTES if volume.remote else _DECODED_BYTES
    count = min(max(budget // volume.chunk_bytes, _MIN_BOXES), _MAX_BOXES)
    voxels = min(math.prod(chunk), _MAX_BOX_BYTES // volume.voxel_bytes)
    return spread_boxes(shape, grown(chunk, shape, voxels), count)


def _uniform(volume: Volume, scale: float, shift: float, description: str) -> Normalization:
    count = volume.facts.channels
    return Normalization(scale=(scale,) * count, shift=(shift,) * count, description=description)


def _from_ranges(
    volume: Volume, source: tuple[float, float], target: tuple[float, float]
) -> Normalization:
    scale = (target[1] - target[0]) / (source[1] - source[0])
    description = f"{format_list(source)} to {format_list(target)}"
    return _uniform(volume, scale, target[0] - source[0] * scale, description)


def _from_mean_and_std(volume: Volume, setting: NormalizeConfig, key: str) -> Normalization:
    count, each, shown = volume.facts.channels, {}, []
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


def _from_statistics(volume: Volume, setting: Setting, key: str) -> Normalization:
    percentiles = setting.percentiles if isinstance(setting, NormalizeConfig) else None
    name = f"percentiles {format_list(percentiles)}" if percentiles else "zscore"
    scope = sample_scope(volume)
    scales, shifts, found = [], [], []
    for channel, raw in enumerate(clipped_sample(volume, setting, skip_unreadable=False)):
        values = raw[np.isfinite(raw)].astype(np.float64)
        where = key if volume.facts.channels == 1 else f"Channel {channel} of {key}"
        fix = f"Check the data, or set {key}.normalize to fixed values."
        if values.size == 0:
            raise VolumeError(f"{where} has no finite value in {scope}. {fix}")
        if values.min() == values.max():
            raise VolumeError(
                f"{where} is constant ({values[0]:g}) in {scope}, so it has no {name}. {fix}"
            )
        if percentiles:
            zero, high = map(float, np.percentile(values, percentiles, overwrite_input=True))
            if zero == high:
                raise VolumeError(
                    f"{where} is {zero:g} at both {name}. Set {key}.normalize to wider ones."
                )
            width = high - zero
            found.append(f"[{zero:g}, {high:g}] to [0, 1]")
        else:
            zero = float(values.mean())
            values -= zero
            width = math.sqrt(np.square(values, out=values).mean())
            found.append(f"mean {zero:g}, std {width:g}")
        scales.append(1 / width)
        shifts.append(-zero / width)
    description = f"{name} of {scope}: {'; '.join(found)}"
    return Normalization(scale=tuple(scales), shift=tuple(shifts), description=description)
