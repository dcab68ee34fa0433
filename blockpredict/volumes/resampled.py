"""A job's inputs at the model's voxel size: a pyramid level of each, resampled as it is read."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.config import Config, InputConfig, ModelConfig
from blockpredict.config.quantities import format_list
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Triple, slices_of
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.regridding import Regridding, affected_by, covering
from blockpredict.geometry.units import KNOWN_UNITS, canonical_unit, convert, exact
from blockpredict.geometry.volume_info import Resampling, VolumeInfo, maps_to_model
from blockpredict.volumes.pyramid import level_for
from blockpredict.volumes.volume import Source, Volume

_MOST_VALUES_AT_ONCE = 1 << 24  # of the level
LARGEST_FACTOR = 64


class ResampledVolume(Volume):
    """A volume on another grid than it is stored on.

    `given` is the volume that the config names, and `level` the one that is read. Samples tell
    whether the data has changed, so their pieces are voxels of `level`.
    """

    def __init__(self, given: Volume, level: Volume, info: VolumeInfo) -> None:
        super().__init__(info, given.key, level.time, level.time_count, like=level)
        self.given, self._level = given, level
        self._maps = maps_to_model(info)
        self._nearest = info.resampled is not None and info.resampled.method == "nearest"

    def close(self) -> None:
        self._level.close()
        if self.given is not self._level:
            self.given.close()

    def at_time(self, time: int) -> Self:
        other = copy.copy(self)
        other.time, other._level = time, self._level.at_time(time)
        return other

    def with_channels(self, channels: Sequence[int]) -> Self:
        other = super().with_channels(channels)
        other._level = self._level.with_channels(channels)
        return other

    def sources(self) -> list[Source]:
        return [Source(self._level, self._needed, self._affected)]

    def _needed(self, roi: Roi) -> Roi:
        return Regridding(self._maps, roi, self._nearest).source

    def _affected(self, roi: Roi) -> Roi:
        return affected_by(self._maps, roi)

    @property
    def chunk_bytes(self) -> int:
        return self._level.chunk_bytes

    def _read(self, roi: Roi) -> np.ndarray:
        regridding = Regridding(self._maps, roi, self._nearest)
        if regridding.source.size * self.info.channels <= _MOST_VALUES_AT_ONCE or roi.size == 1:
            return self._resampled(roi, regridding)
        voxels = np.empty((self.info.channels, *roi.shape), self.dtype)
        # Cut where there are most chunks, so that few are decoded twice.
        chunks = np.divide(roi.shape, self.info.chunk_shape) * np.greater(roi.shape, 1)
        cut = Coordinate(n // 2 * (axis == chunks.argmax()) for axis, n in enumerate(roi.shape))
        front = Roi(roi.begin, [half or n for half, n in zip(cut, roi.shape, strict=True)])
        for part in (front, (roi + cut).intersect(roi)):
            voxels[:, *slices_of(part, roi)] = self.read(part)
        return voxels

    def _resampled(self, roi: Roi, regridding: Regridding) -> np.ndarray:
        return regridding.apply(self._read_level(regridding.source))

    def _read_level(self, roi: Roi) -> np.ndarray:
        return self._level.read(roi)

    def sample_pieces(self) -> list[Roi]:
        return self._level.sample_pieces()

    def region_pieces(self, roi: Roi) -> list[Roi]:
        inside = roi.intersect(self.roi)
        return self._level.region_pieces(Regridding(self._maps, inside, self._nearest).source)

    def digests(self, pieces: Sequence[Roi]) -> list[str | None]:
        return self._level.digests(pieces)


def at_model_voxel_size(volumes: Sequence[Volume], config: Config) -> list[Volume]:
    """Bring the inputs to one grid, with `model.voxel_size` and the first input's corner."""
    if not (config.model.voxel_size or config.model.units):
        return list(volumes)
    try:
        if not config.model.voxel_size:
            raise ConfigError(
                "model.units are those of model.voxel_size. Add that, or remove them."
            )
        grid = model_grid(config.model, volumes[0])
        first = _on_grid(volumes[0], config.input[0], grid, is_first=True)
        others = zip(volumes[1:], config.input[1:], strict=True)
        return [first, *(_on_grid(v, setting, first.info, False) for v, setting in others)]
    except BaseException:
        for volume in volumes:
            volume.close()
        raise


def stretched(info: VolumeInfo, shape: Triple, orders: Triple, orders_back: Triple) -> VolumeInfo:
    """Return the info of a volume in floats, with another shape over the same extent."""
    update: dict[str, object] = {"dtype": np.result_type(info.dtype, np.float32).name}
    if shape != info.shape:
        rows = list(zip(info.voxel_size, info.chunk_shape, info.shape, shape, strict=True))
        update |= {
            "shape": shape,
            "voxel_size": tuple(size * (n / m) for size, _, n, m in rows),
            "chunk_shape": tuple(min(math.ceil(side * m / n), m) for _, side, n, m in rows),
            "resampled": Resampling(
                given=info, level=info, method="spline", orders=orders, orders_back=orders_back
            ),
        }
    return info.model_copy(update=update)


def changed_with_level(info: VolumeInfo, roi: Roi) -> Roi:
    """Return the voxels of an input that change with a region of the level that is read."""
    return affected_by(maps_to_model(info), roi) if info.resampled else roi


def changed_with_given(info: VolumeInfo, roi: Roi) -> Roi:
    """Return the voxels of an input that change with a region of what the config names."""
    return changed_with_level(info, covering(axis_maps(info.as_given, info.as_read), roi))


def model_grid(model: ModelConfig, first: Volume) -> VolumeInfo:
    """Return the first input's info with the model's voxel size, in that input's units."""
    info, asked = first.info, model.voxel_size or ()
    if len(asked) > info.ndim:
        raise ConfigError(
            f"model.voxel_size is {format_list(asked)}, but {first.key} is 2D. Give y and x."
        )
    units = canonical_unit(model.units)
    if units not in (None, *KNOWN_UNITS):
        raise ConfigError(f"model.units is `{model.units}`. Give one of {', '.join(KNOWN_UNITS)}.")
    _check_has_size(first, asked)
    # With a unit, what is in doubt is the spacing of sections, which y and x alone don't need.
    if info.size_doubt and (len(asked) == info.ndim or not info.units):
        raise ConfigError(
            f"The model has a voxel size, but {first.key} {info.size_doubt}. "
            f"Set {first.key}.voxel_size."
        )
    if units and not info.units:
        raise ConfigError(
            f"model.voxel_size is in {units}, but {first.key} has no units. Set {first.key}.units."
        )
    size = [*info.voxel_size[: 3 - len(asked)], *(convert(n, units, info.units) for n in asked)]
    return info.model_copy(update={"voxel_size": tuple(size)})


def _check_has_size(volume: Volume, wanted: tuple[float, ...]) -> None:
    if volume.info.origins["voxel_size"] == "default":
        raise ConfigError(
            f"The model has a voxel size, but {volume.key} has no voxel size in its metadata. "
            f"Set {volume.key}.voxel_size."
        ).offering(f"{volume.key}.voxel_size", [(1, *wanted)[-volume.info.ndim :]])


def _on_grid(given: Volume, setting: InputConfig, grid: VolumeInfo, is_first: bool) -> Volume:
    """Resample a volume to the voxels of `grid` that cover it. The first keeps its own corner."""
    _check_has_size(given, grid.voxel_size)
    if given.info.ndim != grid.ndim:
        return given  # planning refuses it
    if grid.ndim == 2 and given.info.units and grid.units:  # a section is 1 thick in any unit
        grid = grid.in_units(given.info.units)
    level = level_for(given, setting, grid)
    stored = level.info
    if is_first:
        grid = grid.model_copy(update={"offset": stored.offset})
    maps = axis_maps(stored, grid)
    if level is given and all(each.copies for each in maps):
        return given
    check_factor(float(max(max(m.ratio, 1 / m.ratio) for m in maps)), level, grid)
    box = covering(maps, level.roi)
    corners = zip(grid.offset, box.begin, grid.voxel_size, strict=True)
    chunks = zip(stored.chunk_shape, maps, box.shape, strict=True)
    keeps_values = setting.resample == "nearest" or all(each.copies for each in maps)
    update = {
        "shape": tuple(box.shape),
        "voxel_size": grid.voxel_size,
        "offset": tuple(float(exact(o) + index * exact(size)) for o, index, size in corners),
        "units": stored.units and (grid.units or stored.units),
        "chunk_shape": tuple(min(math.ceil(side / m.ratio), n) for side, m, n in chunks),
        "dtype": stored.dtype if keeps_values else np.result_type(stored.dtype, np.float32).name,
        "resampled": Resampling(
            given=given.info, level=stored, method="nearest" if keeps_values else "linear"
        ),
    }
    return ResampledVolume(given, level, given.info.model_copy(update=update))


def check_factor(factor: float, volume: Volume, grid: VolumeInfo) -> None:
    if factor > LARGEST_FACTOR:
        raise ConfigError(
            f"{volume.key} has voxels of {_size(volume.info)}, and the model takes {_size(grid)}: "
            f"a factor of {factor:.4g}, where the limit is {LARGEST_FACTOR}. Check "
            "model.voxel_size and model.units."
        )


def _size(info: VolumeInfo) -> str:
    return f"{format_list(info.shown(info.voxel_size))} {info.units or ''}".strip()
