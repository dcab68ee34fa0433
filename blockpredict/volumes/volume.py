"""An input or mask of any format, read as c, z, y, x."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Self

import numpy as np
import xxhash
from funlib.geometry import Roi

from blockpredict.config import Padding, is_url
from blockpredict.config.credentials import without_credentials
from blockpredict.geometry.blocks import slices_of
from blockpredict.geometry.volume_info import Normalization, VolumeFacts
from blockpredict.volumes.presence import WatchedArray
from blockpredict.volumes.readers.piece_cache import PieceCache
from blockpredict.volumes.sampling import covering_boxes, grown, spread_boxes
from blockpredict.volumes.stored import Slices, StoredArray, shape_of

_DIGEST_PIECES = 64
_DIGEST_BYTES = 64 << 20
_THREADS_FROM_BYTES = 2**20  # for less, threads cost more than they save
_DIGEST_PIECE_BYTES = 1 << 20
_LEAST_CACHED_VOXELS = 1 << 16  # thin strips are cached in bands, as each piece costs a read
_DECODING_THREADS = 4


class Volume:
    """An open input or mask, read as c, z, y, x. Any number of threads may read at once.

    Create one with `open_volume` or `wrap_array`.
    """

    def __init__(
        self,
        stored: StoredArray,
        facts: VolumeFacts,
        key: str,
        positions: dict[str, int],
        channels: tuple[int, ...],
        time: int,
    ) -> None:
        """Wrap `stored`. `positions` maps each of its roles (t, c, z, y, x) to a stored axis."""
        self.facts = facts
        self.key = key
        self.dtype = np.dtype(facts.dtype)
        self.roi = Roi((0, 0, 0), facts.shape)
        self.remote = is_url(facts.location)
        self.ancestors, self.is_written = stored.ancestors, stored.is_written
        self.attributes, self._stored = stored.attributes, stored
        self._watched = WatchedArray(stored, f"{key}: {without_credentials(facts.location)}")
        self._positions = positions
        self.time = time
        self.time_count = stored.shape[positions["t"]] if "t" in positions else 1
        self._cache: PieceCache | None = None
        self._channel_slices = _consecutive_slices(channels)
        kept = [positions[role] for role in "czyx" if role in positions]
        self._order = [axis for axis in range(len(stored.shape)) if axis not in kept] + kept

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._cache = None
        self._stored.close()

    def cache_pieces(self, most_bytes: int) -> None:
        """Keep up to so many bytes of whole, decoded pieces for later reads. 0 keeps none."""
        self._cache = PieceCache(most_bytes) if most_bytes else None

    def at_time(self, time: int) -> Self:
        """Return another time point of the same open array."""
        other = copy.copy(self)
        other.time = time
        return other

    def with_facts(self, facts: VolumeFacts) -> Self:
        """Return the same voxels in another place."""
        other = copy.copy(self)
        other.facts = facts
        return other

    def derived(self, facts: VolumeFacts, read: Callable[[Self, Roi], np.ndarray]) -> "Volume":
        """Return a volume whose voxels `read` makes from this one. Closing it closes this one."""

        def read_slices(slices: Slices) -> np.ndarray:
            time, channels, *space = slices
            roi = Roi([axis.start for axis in space], shape_of(tuple(space)))
            return read(self.at_time(time.start), roi)[np.newaxis, channels]

        stored = StoredArray(
            format=facts.format,
            shape=(self.time_count, facts.channels, *facts.shape),
            dtype=np.dtype(facts.dtype),
            read=read_slices,
            chunks=(1, facts.channels, *facts.chunk_shape),
            attributes=self.attributes,
            ancestors=self.ancestors,
            is_written=self.is_written,
            close=self.close,
        )
        positions = {role: axis for axis, role in enumerate("tczyx")}
        return Volume(stored, facts, self.key, positions, tuple(range(facts.channels)), self.time)

    def own_normalization(self) -> Normalization | None:
        """Return the normalisation that the model's folder prescribes, if there is one."""
        return None

    @property
    def value_range(self) -> tuple[float, ...] | None:
        """What 0 and the type's maximum stand for, if it is an output of ours or a level of one."""
        holders = [self.attributes, *(ancestor.attributes for ancestor in self.ancestors[:1])]
        records = (holder.get("blockpredict") for holder in holders if self.dtype.kind == "u")
        return next((tuple(r["range"]) for r in records if r and r.get("range")), None)

    @property
    def voxel_bytes(self) -> int:
        return self.facts.channels * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        """The bytes decoded to read one voxel, with any channels and times in its chunk."""
        chunk = self._stored.chunks or self.facts.chunk_shape
        stored = math.prod(chunk) * self.dtype.itemsize
        return max(stored, math.prod(self.facts.chunk_shape) * self.voxel_bytes)

    def read(self, roi: Roi) -> np.ndarray:
        """Read the raw values in `roi`, which lies inside the volume, as a new C-order array."""
        if roi.empty:
            return np.zeros((self.facts.channels, *roi.shape), self.dtype)
        if not self.roi.contains(roi):
            raise ValueError(f"{roi} is not inside {self.key}, of shape {self.facts.shape}")
        cache = self._cache
        return self._read_through(cache, roi) if cache else self._read_stored(roi)

    def _read_through(self, cache: PieceCache, roi: Roi) -> np.ndarray:
        voxels = np.empty((self.facts.channels, *roi.shape), self.dtype)
        depth, rows, columns = self.facts.chunk_shape
        shape = (depth, rows * max(1, _LEAST_CACHED_VOXELS // (depth * rows * columns)), columns)

        def copy(corner: tuple[int, ...]) -> None:
            piece = Roi(corner, shape).intersect(self.roi)
            part = piece.intersect(roi)
            decoded = cache.get(corner, partial(self._read_stored, piece))
            voxels[:, *slices_of(part, roi)] = decoded[:, *slices_of(part, piece)]

        ranges = zip(roi.begin, roi.end, shape, strict=True)
        corners = itertools.product(*(range(a - a % n, b, n) for a, b, n in ranges))
        with ThreadPoolExecutor(_DECODING_THREADS) as pool:
            list(pool.map(copy, corners))
        return voxels

    def _read_stored(self, roi: Roi) -> np.ndarray:
        parts = [self._read_channels(roi, part) for part in self._channel_slices]
        return np.ascontiguousarray(
            parts[0] if len(parts) == 1 else np.concatenate(parts), self.dtype
        )

    def _read_channels(self, roi: Roi, channels: slice) -> np.ndarray:
        wanted = dict(zip("zyx", map(slice, roi.begin, roi.end), strict=True))
        wanted |= {"c": channels, "t": slice(self.time, self.time + 1)}
        slices = [slice(0, 1)] * len(self._stored.shape)
        for role, axis in self._positions.items():
            slices[axis] = wanted[role]
        return self._watched.read(tuple(slices)).transpose(self._order).reshape(-1, *roi.shape)

    def read_padded(self, roi: Roi, pad: Padding) -> np.ndarray:
        """Read `roi`, padding like `np.pad` wherever it reaches outside the volume."""
        if roi.empty or self.roi.contains(roi):
            return self.read(roi)
        if pad == "zeros":
            padded = np.zeros((self.facts.channels, *roi.shape), self.dtype)
            inside = self.roi.intersect(roi)
            if not inside.empty:
                padded[:, *(inside - roi.begin).to_slices()] = self.read(inside)
            return padded

        sources = [
            _source_indices(np.arange(begin, end), length, pad)
            for begin, end, length in zip(roi.begin, roi.end, self.facts.shape, strict=True)
        ]
        needed = Roi([s.min() for s in sources], [np.ptp(s) + 1 for s in sources])
        voxels = self.read(needed)
        for axis in (2, 1, 0):
            if roi.begin[axis] < 0 or roi.end[axis] > self.facts.shape[axis]:
                voxels = voxels.take(sources[axis] - needed.begin[axis], axis + 1)
        return voxels

    def sample_digest(self, every: int = 1) -> list[str | None]:
        """Hash each of `sample_pieces`. A piece that can't be read has None."""
        return self.digests(self.sample_pieces()[::every])

    def sample_pieces(self) -> list[Roi]:
        """Return a fixed sample. It covers all of a small volume, and all of an array in memory."""
        shape, chunk = self.facts.shape, self.facts.chunk_shape
        if self._stored.in_memory:
            return covering_boxes(shape, grown(chunk, shape, _DIGEST_PIECE_BYTES), _DIGEST_PIECES)
        return self._sample_of(shape)

    def region_digest(self, roi: Roi) -> list[str | None]:
        """Hash each of `region_pieces`."""
        return self.digests(self.region_pieces(roi))

    def region_pieces(self, roi: Roi) -> list[Roi]:
        """Return a fixed sample of `roi`, or [] if it would add nothing to `sample_pieces`."""
        roi = roi.intersect(self.roi)
        is_small = self.roi.size * self.voxel_bytes <= _DIGEST_BYTES
        if is_small or self._stored.in_memory or roi == self.roi:
            return []
        return [box + roi.begin for box in self._sample_of(roi.shape)]

    def _sample_of(self, shape: Sequence[int]) -> list[Roi]:
        chunk = self.facts.chunk_shape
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
