"""An input or mask of any format, read as c, z, y, x."""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import xxhash
from funlib.geometry import Roi

from blockpredict.config import Padding, is_url
from blockpredict.config.credentials import without_credentials
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.volume_info import Normalization, VolumeInfo
from blockpredict.volumes.chunk_cache import ChunkCache
from blockpredict.volumes.presence import WatchedArray
from blockpredict.volumes.sampling import capped, covering_boxes, grown, spread_boxes
from blockpredict.volumes.stored import (
    Ancestor,
    ArrayFiles,
    Attributes,
    Slices,
    StoredArray,
)

_DIGEST_PIECES = 64
_DIGEST_BYTES = 64 << 20
_THREADS_FROM_BYTES = 2**20  # for less, threads cost more than they save
_DIGEST_PIECE_BYTES = 1 << 20
_LEAST_CACHED_VOXELS = 1 << 16  # thin strips are cached in bands, as each chunk costs a read
_DECODING_THREADS = 4
_HASHED_BYTES = 64 << 20  # at once. Stored digests depend on it.


@dataclass(frozen=True)
class Source:
    """A volume from which another is derived, and how their boxes correspond."""

    volume: "Volume"
    needed: Callable[[Roi], Roi] = lambda roi: roi  # the box that a derived box is made from
    affected: Callable[[Roi], Roi] = lambda roi: roi  # the derived box that changes with a box


class Volume(ABC):
    """An open input or mask, read as c, z, y, x. Any number of threads may read at once.

    It is a `StoredVolume`, or derived from others. Create one with `open_volume` or `wrap_array`.
    """

    in_memory = False

    def __init__(
        self, info: VolumeInfo, key: str, time: int, time_count: int, like: "Volume | StoredArray"
    ) -> None:
        """`like` has its attributes and the groups above it."""
        self.info, self.key, self.time, self.time_count = info, key, time, time_count
        self.dtype = np.dtype(info.dtype)
        self.roi = Roi((0, 0, 0), info.shape)
        self.remote = is_url(info.location)
        self.attributes: Attributes = like.attributes
        self.ancestors: tuple[Ancestor, ...] = like.ancestors
        self.is_written: bool = like.is_written

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    def sources(self) -> list[Source]:
        """Return the volumes that it is derived from, at its time and with only its channels."""
        return []

    def cache_pieces(self, most_bytes: int) -> None:
        """Keep up to so many bytes of whole, decoded chunks for later reads. 0 keeps none."""
        for source in (sources := self.sources()):
            source.volume.cache_pieces(most_bytes // len(sources))

    def at_time(self, time: int) -> Self:
        """Return another time point of the same open array."""
        other = copy.copy(self)
        other.time = time
        return other

    def with_info(self, info: VolumeInfo) -> Self:
        """Return the same voxels in another place."""
        other = copy.copy(self)
        other.info = info
        return other

    def with_channels(self, channels: Sequence[int]) -> Self:
        """Return some of this volume's channels."""
        return self.with_info(self.info.model_copy(update={"channels": len(channels)}))

    def stored_parts(self, roi: Roi) -> list[tuple["StoredVolume", Roi]]:
        """Return the stored volumes and their boxes on which the voxels in `roi` depend."""
        roi = roi.intersect(self.roi)
        sources = [] if roi.empty else self.sources()
        return [part for each in sources for part in each.volume.stored_parts(each.needed(roi))]

    def copies_of(self, roi: Roi) -> list[Roi]:
        """Return the boxes elsewhere in which `replace_sections` shows what is stored at `roi`."""
        roi = roi.intersect(self.roi)
        sources = [] if roi.empty else self.sources()
        return [s.affected(box) for s in sources for box in s.volume.copies_of(s.needed(roi))]

    def digest(self, roi: Roi) -> int:
        """Return a non-zero 64-bit hash of the stored voxels on which those in `roi` depend.

        It is the same for any chunks, compression or format.
        """
        state = xxhash.xxh3_64()
        for part, box in self.stored_parts(roi):
            state.update(f"{part.dtype.name} {part.info.channels} {list(box.shape)}".encode())
            sides = capped(box.shape, _HASHED_BYTES // part.voxel_bytes)
            for corner in itertools.product(*map(range, box.begin, box.end, sides)):
                state.update(part.read(Roi(corner, sides).intersect(box)).data)
        return state.intdigest() or 1

    def levels(self) -> Sequence[str]:
        """Return the locations at which the other levels of its pyramid may be."""
        return ()

    def own_normalization(self) -> Normalization | None:
        """Return the normalisation that the model's folder prescribes, if there is one."""
        return None

    @property
    def for_statistics(self) -> "Volume":
        """The volume on whose values `normalize` is measured."""
        return self

    @property
    def value_range(self) -> tuple[float, ...] | None:
        """What 0 and the type's maximum stand for, if it is an output of ours or a level of one."""
        holders = [self.attributes, *(ancestor.attributes for ancestor in self.ancestors[:1])]
        records = (holder.get("blockpredict") for holder in holders if self.dtype.kind == "u")
        return next((tuple(r["range"]) for r in records if r and r.get("range")), None)

    @property
    def voxel_bytes(self) -> int:
        return self.info.channels * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        """The bytes decoded to read one voxel."""
        return math.prod(self.info.chunk_shape) * self.voxel_bytes

    def read(self, roi: Roi) -> np.ndarray:
        """Read the raw values in `roi`, which lies inside the volume, as a new C-order array."""
        if roi.empty:
            return np.zeros((self.info.channels, *roi.shape), self.dtype)
        if not self.roi.contains(roi):
            raise ValueError(f"{roi} is not inside {self.key}, of shape {self.info.shape}")
        return self._read(roi)

    @abstractmethod
    def _read(self, roi: Roi) -> np.ndarray:
        """Read a box that is inside the volume, and not empty."""

    def unpadded(self, roi: Roi, pad: Padding) -> Roi:
        """Return the box inside the volume that `read_padded` reads. It may be empty."""
        if roi.empty or pad == "zeros" or self.roi.contains(roi):
            return self.roi.intersect(roi)
        indices = self._padded_indices(roi, pad)
        return Roi([each.min() for each in indices], [np.ptp(each) + 1 for each in indices])

    def _padded_indices(self, roi: Roi, pad: Padding) -> list[np.ndarray]:
        rows = zip(roi.begin, roi.end, self.info.shape, strict=True)
        return [_source_indices(np.arange(begin, end), length, pad) for begin, end, length in rows]

    def read_padded(self, roi: Roi, pad: Padding) -> np.ndarray:
        """Read `roi`, padding like `np.pad` wherever it reaches outside the volume."""
        if roi.empty or self.roi.contains(roi):
            return self.read(roi)
        inside = self.unpadded(roi, pad)
        if pad == "zeros":
            padded = np.zeros((self.info.channels, *roi.shape), self.dtype)
            if not inside.empty:
                padded[:, *slices_of(inside, roi)] = self.read(inside)
            return padded
        voxels, indices = self.read(inside), self._padded_indices(roi, pad)
        for axis in (2, 1, 0):
            if roi.begin[axis] < 0 or roi.end[axis] > self.info.shape[axis]:
                voxels = voxels.take(indices[axis] - inside.begin[axis], axis + 1)
        return voxels

    def sample_digest(self, every: int = 1) -> list[str | None]:
        """Hash each of `sample_pieces`. A piece that can't be read has None."""
        return self.digests(self.sample_pieces()[::every])

    def sample_pieces(self) -> list[Roi]:
        """Return a fixed sample. It covers all of a small volume, and all of an array in memory."""
        shape, chunk = self.info.shape, self.info.chunk_shape
        if self.in_memory:
            return covering_boxes(shape, grown(chunk, shape, _DIGEST_PIECE_BYTES), _DIGEST_PIECES)
        return self._sample_of(shape)

    def region_pieces(self, roi: Roi) -> list[Roi]:
        """Return a fixed sample of `roi`, or [] if it would add nothing to `sample_pieces`."""
        roi = roi.intersect(self.roi)
        is_small = self.roi.size * self.voxel_bytes <= _DIGEST_BYTES
        if is_small or self.in_memory or roi == self.roi:
            return []
        return [box + roi.begin for box in self._sample_of(roi.shape)]

    def _sample_of(self, shape: Sequence[int]) -> list[Roi]:
        chunk = self.info.chunk_shape
        if math.prod(shape) * self.voxel_bytes <= _DIGEST_BYTES:
            return covering_boxes(shape, chunk, _DIGEST_PIECES)
        budget = _DIGEST_BYTES // 4 if self.remote else _DIGEST_BYTES
        count = min(max(budget // self.chunk_bytes, 2), _DIGEST_PIECES)
        voxels = min(math.prod(chunk), budget // count // self.voxel_bytes)
        return spread_boxes(shape, grown(chunk, shape, voxels), count)

    def digests(self, pieces: Sequence[Roi]) -> list[str | None]:
        """Hash each piece. One that can't be read has None."""
        if self.roi.size * self.voxel_bytes < _THREADS_FROM_BYTES and not self.remote:
            return list(map(self._digest, pieces))
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(self._digest, pieces))

    def _digest(self, roi: Roi) -> str | None:
        try:
            voxels = self.read(roi)
        except Exception:  # Each library has its own errors. The block's read will report it.
            return None
        return xxhash.xxh3_128_hexdigest(voxels.data)


@dataclass(eq=False)
class _Held:
    """Voxels that were read for a block."""

    time: int
    channels: tuple[int, ...]
    roi: Roi
    voxels: np.ndarray


@dataclass
class _Decoded:
    """What is in memory of a stored array. Its time points and channels share it."""

    chunks: ChunkCache | None = None
    held: list[_Held] = field(default_factory=list)


class StoredVolume(Volume):
    """Some channels of a stored array, whose axes have been given their roles."""

    def __init__(
        self,
        stored: StoredArray,
        info: VolumeInfo,
        key: str,
        positions: dict[str, int],
        channels: tuple[int, ...],
        time: int,
    ) -> None:
        """`positions` maps each of the array's roles (t, c, z, y, x) to a stored axis."""
        time_count = stored.shape[positions["t"]] if "t" in positions else 1
        super().__init__(info, key, time, time_count, like=stored)
        self._stored, self._positions, self._channels = stored, positions, channels
        self.in_memory = stored.in_memory
        self._watched = WatchedArray(stored, f"{key}: {without_credentials(info.location)}")
        self._decoded = _Decoded()
        kept = [positions[role] for role in "czyx" if role in positions]
        self._order = [axis for axis in range(len(stored.shape)) if axis not in kept] + kept

    def close(self) -> None:
        self._decoded.chunks = None
        self._stored.close()

    def cache_pieces(self, most_bytes: int) -> None:
        self._decoded.chunks = ChunkCache(most_bytes) if most_bytes else None

    @contextmanager
    def holding(self, roi: Roi, voxels: np.ndarray) -> Iterator[None]:
        """Meanwhile, answer reads inside a box from these voxels."""
        self._decoded.held.append(held := _Held(self.time, self._channels, roi, voxels))
        try:
            yield
        finally:
            self._decoded.held.remove(held)

    def with_channels(self, channels: Sequence[int]) -> Self:
        other = super().with_channels(channels)
        other._channels = tuple(self._channels[c] for c in channels)
        return other

    def own_channels(self, voxels: np.ndarray) -> np.ndarray:
        """Return this volume's channels of what `with_all_channels` has read."""
        return voxels if self._channels == tuple(range(len(voxels))) else voxels[[*self._channels]]

    def with_all_channels(self) -> Self:
        """Return it with every stored channel, whichever the config chose."""
        other = copy.copy(self)
        count = self._stored.shape[self._positions["c"]] if "c" in self._positions else 1
        other._channels = tuple(range(count))
        return other.with_channels(other._channels)

    def stored_parts(self, roi: Roi) -> list[tuple["StoredVolume", Roi]]:
        inside = roi.intersect(self.roi)
        return [] if inside.empty else [(self, inside)]

    def levels(self) -> Sequence[str]:
        return self._stored.levels()

    def list_files(self) -> ArrayFiles | None:
        """Return its files, or None if they can't be listed."""
        return self._stored.list_files() if self._stored.list_files else None

    def stored_boxes(self, roi: Roi) -> list[Slices]:
        """Return the boxes of the stored array that hold `roi`: one for each run of channels."""
        wanted = dict(zip("zyx", map(slice, roi.begin, roi.end), strict=True))
        wanted["t"] = slice(self.time, self.time + 1)
        roles = {axis: role for role, axis in self._positions.items()}
        return [
            tuple(
                (wanted | {"c": channels})[roles[axis]] if axis in roles else slice(0, 1)
                for axis in range(len(self._stored.shape))
            )
            for channels in _consecutive_slices(self._channels)
        ]

    def places_of(self, box: Slices) -> list[tuple[int | None, Roi]]:
        """Return where a box of the stored array lies: its time points (None for all) and ROI."""
        ranges = dict.fromkeys("tcz", range(1)) | {
            role: range(self._stored.shape[axis])[box[axis]]
            for role, axis in self._positions.items()
        }
        roi = Roi([ranges[role].start for role in "zyx"], [len(ranges[role]) for role in "zyx"])
        if roi.empty or not any(channel in ranges["c"] for channel in self._channels):
            return []
        times = [None] if len(ranges["t"]) == self.time_count else ranges["t"]
        return [(time, roi) for time in times]

    @property
    def chunk_bytes(self) -> int:
        """The bytes decoded to read one voxel, with any channels and times in its chunk."""
        chunk = self._stored.chunks or self.info.chunk_shape
        stored = math.prod(chunk) * self.dtype.itemsize
        return max(stored, super().chunk_bytes)

    def _read(self, roi: Roi) -> np.ndarray:
        # The newest, so that no block reads older voxels than those that were hashed for it.
        for held in self._decoded.held[::-1]:
            if (held.time, held.channels) == (self.time, self._channels) and held.roi.contains(roi):
                return held.voxels[:, *slices_of(roi, held.roi)].copy()
        cache = self._decoded.chunks
        return self._read_through(cache, roi) if cache else self._read_stored(roi)

    def _read_through(self, cache: ChunkCache, roi: Roi) -> np.ndarray:
        voxels = np.empty((self.info.channels, *roi.shape), self.dtype)
        depth, rows, columns = self.info.chunk_shape
        shape = (depth, rows * max(1, _LEAST_CACHED_VOXELS // (depth * rows * columns)), columns)

        def copy(corner: tuple[int, ...]) -> None:
            chunk = Roi(corner, shape).intersect(self.roi)
            part = chunk.intersect(roi)
            decoded = cache.get(
                (self.time, self._channels, corner), partial(self._read_stored, chunk)
            )
            voxels[:, *slices_of(part, roi)] = decoded[:, *slices_of(part, chunk)]

        ranges = zip(roi.begin, roi.end, shape, strict=True)
        corners = itertools.product(*(range(a - a % n, b, n) for a, b, n in ranges))
        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            list(pool.map(copy, corners))
        return voxels

    def _read_stored(self, roi: Roi) -> np.ndarray:
        parts = [
            self._watched.read(box).transpose(self._order).reshape(-1, *roi.shape)
            for box in self.stored_boxes(roi)
        ]
        return np.ascontiguousarray(
            parts[0] if len(parts) == 1 else np.concatenate(parts), self.dtype
        )


def _consecutive_slices(channels: tuple[int, ...]) -> list[slice]:
    """Group channel numbers into slices of consecutive ones."""
    slices: list[slice] = []
    for channel in channels:
        if slices and slices[-1].stop == channel:
            slices[-1] = slice(slices[-1].start, channel + 1)
        else:
            slices.append(slice(channel, channel + 1))
    return slices


def _source_indices(indices: np.ndarray, length: int, pad: Padding) -> np.ndarray:
    """Map indices along a padded axis to the indices of the voxels that they copy."""
    if pad == "edge" or length == 1:
        return indices.clip(0, length - 1)
    repeated = int(pad == "symmetric")  # the voxel at the face
    period = 2 * (length - 1 + repeated)
    folded: np.ndarray = np.minimum(indices % period, (-indices - repeated) % period)
    return folded
