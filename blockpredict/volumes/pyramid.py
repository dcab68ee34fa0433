"""Finding a coarser level of a volume's pyramid."""

import math
from collections.abc import Iterator
from fractions import Fraction

from blockpredict.config import VolumeConfig
from blockpredict.errors import VolumeError
from blockpredict.geometry.grid import axis_maps
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.volumes.opening import open_volume
from blockpredict.volumes.volume import Volume


def coarse_level(volume: Volume, config: VolumeConfig, most_bytes: int) -> Volume | None:
    """Open the first pyramid level of at most `most_bytes`, or return None.

    The level is stretched to cover `volume`, so its placement is only approximate.
    """
    for level in other_levels(volume, config):
        own, finest = level.info, volume.info
        if math.prod(own.shape) * level.voxel_bytes <= most_bytes:
            rows = zip(finest.voxel_size, finest.shape, own.shape, strict=True)
            size = tuple(side * fine / coarse for side, fine, coarse in rows)
            place = {"voxel_size": size, "offset": finest.offset, "units": finest.units}
            return level.with_info(own.model_copy(update=place))
        level.close()
    return None


def level_for(volume: Volume, config: VolumeConfig, grid: VolumeInfo) -> Volume:
    """Open the coarsest level that is no coarser than `grid` on any axis, or return `volume`.

    Along an axis on which `volume` is too coarse already, the level must be as fine as it is.
    """
    limits = [max(each.ratio, Fraction(1)) for each in axis_maps(volume.info, grid)]
    if max(limits) == 1 or config.voxel_size:
        return volume
    best, coarsest = volume, Fraction(1)
    for level in other_levels(volume, config):
        factors = _factors(level, volume)
        fits = factors and all(1 <= f <= most for f, most in zip(factors, limits, strict=True))
        if config.replacements and level.info.shape[0] != volume.info.shape[0]:
            fits = False  # it has averaged the replaced sections into their neighbours
        if fits and math.prod(factors) > coarsest:
            best, level, coarsest = level, best, math.prod(factors, start=Fraction(1))
        if level is not volume:
            level.close()
    return best


def _factors(level: Volume, volume: Volume) -> list[Fraction]:
    """Return how much coarser a level is, or [] unless its metadata lays it over the volume."""
    kinds = [
        (each.info.channels, each.dtype, each.info.ndim, each.info.units, each.time_count)
        for each in (level, volume)
    ]
    if kinds[0] != kinds[1]:
        return []
    maps = axis_maps(volume.info, level.info)
    overlays = all(
        abs(m.start) < m.ratio and abs(n * m.ratio - m.length) < m.ratio
        for m, n in zip(maps, level.info.shape, strict=True)
    )
    return [each.ratio for each in maps] if overlays else []


def other_levels(volume: Volume, config: VolumeConfig) -> Iterator[Volume]:
    """Open each level that the volume's pyramid may have. The caller closes them."""
    for location in volume.levels():
        try:
            yield open_volume(config.model_copy(update={"path": location}), volume.key)
        except VolumeError:
            continue  # people copy only the levels that they need
