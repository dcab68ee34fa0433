"""The values of a volume: all of a small one, a fixed sample, or a count of every voxel."""

import itertools
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.errors import VolumeError, describe
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.distribution import Distribution
from blockpredict.volumes.sampling import covering_boxes, grown, spread_boxes
from blockpredict.volumes.volume import Volume

Channels = Sequence[Distribution]
Clip = tuple[float, float] | None

_MAX_VALUES = 1 << 25  # kept in memory, over all channels
_DECODED_BYTES = 512 << 20
_FETCHED_BYTES = 64 << 20
_MIN_BOXES, _MAX_BOXES = 8, 1024
_MAX_BOX_BYTES = 16 << 20
_CENSUS_BLOCK_BYTES, _COUNTED_AT_ONCE = 128 << 20, 1 << 22


@dataclass(frozen=True)
class ValueSample:
    """Each channel's raw values. A sample of a large volume also has its two halves."""

    whole: Channels
    halves: tuple[Channels, Channels] | None = None

    @classmethod
    def of(cls, volume: Volume, clip: Clip) -> "ValueSample":
        boxes = _boxes(volume)
        stride = -(-sum(box.size for box in boxes) * volume.info.channels // _MAX_VALUES)

        def read_subsampled(box: Roi) -> list[Distribution]:
            voxels = read_for_statistics(volume, box).reshape(volume.info.channels, -1)
            # A stride that shared a factor with the rows would sample only some columns.
            step = next(s for s in range(stride, stride + 64) if math.gcd(s, box.shape[2]) == 1)
            return [Distribution.of(channel[::step].copy(), clip) for channel in voxels]

        with ThreadPoolExecutor(8) as pool:
            parts = list(pool.map(read_subsampled, boxes))
        if _is_small(volume):
            return cls(_pooled(parts))
        return cls(_pooled(parts), (_pooled(parts[::2]), _pooled(parts[1::2])))


class ValueCensus:
    """Counts every value of a volume, block by block."""

    def __init__(self, volume: Volume, clip: Clip) -> None:
        self._volume, self._clip = volume, clip

    @staticmethod
    def block_shape(volume: Volume) -> Triple:
        info = volume.info
        return triple(
            grown(info.chunk_shape, info.shape, _CENSUS_BLOCK_BYTES // volume.voxel_bytes)
        )

    def count(self, block: Roi) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {}
        for number, channel in enumerate(read_for_statistics(self._volume, block)):
            parts = np.array_split(channel.ravel(), 1 + block.size // _COUNTED_AT_ONCE)
            found = Distribution.pooled(Distribution.of(p, self._clip).counted() for p in parts)
            arrays |= {f"values{number}": found.values, f"counts{number}": np.asarray(found.counts)}
        return arrays

    def join(self, counts: Iterable[dict[str, NDArray[Any]]]) -> ValueSample:
        numbers = range(self._volume.info.channels)
        each = ([Distribution(c[f"values{n}"], c[f"counts{n}"]) for n in numbers] for c in counts)
        joined = next(each)
        while more := list(itertools.islice(each, 16)):
            joined = _pooled([joined, *more])
        return ValueSample(joined)


def read_for_statistics(volume: Volume, box: Roi) -> NDArray[Any]:
    try:
        return volume.read(box)
    except Exception as error:  # each library has its own
        raise VolumeError(
            f"{volume.key}: the voxels {box} can't be read for its statistics: "
            f"{describe(error)}\nRepair them, or set {volume.key}.normalize to fixed values."
        ) from error


def _pooled(parts: Sequence[Channels]) -> list[Distribution]:
    return [Distribution.pooled(channel) for channel in zip(*parts, strict=True)]


def _is_small(volume: Volume) -> bool:
    return math.prod(volume.info.shape) * volume.info.channels <= _MAX_VALUES


def _boxes(volume: Volume) -> list[Roi]:
    shape, chunk = volume.info.shape, volume.info.chunk_shape
    if _is_small(volume):
        return covering_boxes(shape, chunk, 64)
    budget = _FETCHED_BYTES if volume.remote else _DECODED_BYTES
    count = min(max(budget // volume.chunk_bytes, _MIN_BOXES), _MAX_BOXES)
    voxels = min(math.prod(chunk), _MAX_BOX_BYTES // volume.voxel_bytes)
    return spread_boxes(shape, grown(chunk, shape, voxels), count)
