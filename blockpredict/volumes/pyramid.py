"""Finding a coarser level of a volume's pyramid."""

import math
import re
from collections.abc import Iterator

from blockpredict.config import VolumeConfig
from blockpredict.errors import VolumeError
from blockpredict.volumes.dialects.ome_zarr import level_in
from blockpredict.volumes.opening import open_volume
from blockpredict.volumes.readers import plain_location
from blockpredict.volumes.readers.folders import Folder
from blockpredict.volumes.volume import Volume

_MAX_LEVELS = 16


def coarse_level(volume: Volume, config: VolumeConfig, most_bytes: int) -> Volume | None:
    """Open the first pyramid level of at most `most_bytes`, or return None.

    The level is stretched to cover `volume`, so its placement is only approximate.
    """
    if config.path is None or volume.facts.format not in ("zarr", "n5", "precomputed"):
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
    elif numbered := re.fullmatch(r"(.*)/s(\d+)", address):
        root, names = numbered[1], [f"s{n}" for n in range(int(numbered[2]) + 1, _MAX_LEVELS)]
    else:
        return
    yield from (f"{root}/{name}{mark}{query}" for name in names)
