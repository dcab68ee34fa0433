"""Finding a coarser level of a volume's pyramid."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction

from blockpredict.config import VolumeConfig
from blockpredict.errors import VolumeError
from blockpredict.geometry.volume_info import VolumeFacts
from blockpredict.volumes.dialects.ome_zarr import level_in
from blockpredict.volumes.opening import open_volume
from blockpredict.volumes.readers import plain_location, split_at_file
from blockpredict.volumes.readers.folders import Folder
from blockpredict.volumes.regridding import axis_maps
from blockpredict.volumes.volume import Volume

_MAX_LEVELS = 16


def coarse_level(volume: Volume, config: VolumeConfig, most_bytes: int) -> Volume | None:
    """Open the first pyramid level of at most `most_bytes`, or return None.

    The level is stretched to cover `volume`, so its placement is only approximate.
    """
    if not isinstance(config.path, str) or volume.facts.format not in ("zarr", "n5", "precomputed"):
        return None
    for location in _levels(volume, plain_location(config.path)):
        try:
            level = open_volume(config.model_copy(update={"path": location}), volume.key)
        except VolumeError:
            return None
        own, finest = level.facts, volume.facts
        if math.prod(own.shape) * level.voxel_bytes <= most_bytes:
            rows = zip(finest.voxel_size, finest.shape, own.shape, strict=True)
            size = tuple(side * fine / coarse for side, fine, coarse in rows)
            level.facts = own.model_copy(
                update={"voxel_size": size, "offset": finest.offset, "units": finest.units}
            )
            return level
    return None


def level_for(volume: Volume, config: VolumeConfig, grid: VolumeFacts) -> Volume:
    """Open the coarsest level that is no coarser than `grid` on any axis, or return `volume`.

    Along an axis on which `volume` is too coarse already, the level must be as fine as it is.
    """
    limits = [max(each.ratio, Fraction(1)) for each in axis_maps(volume.facts, grid)]
    has_levels = volume.facts.format in ("zarr", "n5", "precomputed", "imaris", "hdf5")
    if not (has_levels and isinstance(config.path, str) and max(limits) > 1) or config.voxel_size:
        return volume
    best, coarsest = volume, Fraction(1)
    for location in _levels(volume, plain_location(config.path)):
        try:
            level = open_volume(config.model_copy(update={"path": location}), volume.key)
        except VolumeError:
            continue  # people copy only the levels that they need
        factors = _factors(level, volume)
        fits = factors and all(1 <= f <= most for f, most in zip(factors, limits, strict=True))
        if fits and math.prod(factors) > coarsest:
            best, level, coarsest = level, best, math.prod(factors, start=Fraction(1))
        if level is not volume:
            level.close()
    return best


def _factors(level: Volume, volume: Volume) -> list[Fraction]:
    """Return how much coarser a level is, or [] unless its metadata lays it over the volume."""
    kinds = [
        (each.facts.channels, each.dtype, each.facts.ndim, each.facts.units, each.time_count)
        for each in (level, volume)
    ]
    if kinds[0] != kinds[1]:
        return []
    maps = axis_maps(volume.facts, level.facts)
    overlays = all(
        abs(m.start) < m.ratio and abs(n * m.ratio - m.length) < m.ratio
        for m, n in zip(maps, level.facts.shape, strict=True)
    )
    return [each.ratio for each in maps] if overlays else []


def _levels(volume: Volume, location: str) -> Iterator[str]:
    """Yield the locations at which the other levels of the volume's pyramid may be."""
    address, mark, query = location.rstrip("/").partition("?")
    listed = [(a.path, found[0]) for a in volume.ancestors if (found := level_in(a))]
    if listed:
        path, multiscale = listed[0]
        root, names = address.removesuffix(f"/{path}"), [d["path"] for d in multiscale["datasets"]]
    elif volume.facts.format == "precomputed":
        root = address if Folder(location).read("info") else address.rpartition("/")[0]
        info = Folder(root + mark + query).json("info") or {}
        names = [scale["key"] for scale in info.get("scales", ())]
    elif volume.facts.format == "imaris":
        root, names = str(split_at_file(address)[0]), [str(n) for n in range(1, _MAX_LEVELS)]
    elif volume.facts.format == "hdf5":
        view = re.fullmatch(r"(.*/t\d+/s\d+)/\d+/cells", address)  # BigDataViewer's
        if not view:
            return
        root, names = view[1], [f"{n}/cells" for n in range(1, _MAX_LEVELS)]
    elif numbered := re.fullmatch(r"(.*)/s(\d+)", address):
        root, names = numbered[1], [f"s{n}" for n in range(int(numbered[2]) + 1, _MAX_LEVELS)]
    else:
        return
    yield from (f"{root}/{name}{mark}{query}" for name in names)
