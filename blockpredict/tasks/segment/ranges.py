"""Sorting more rows than fit in memory, by sending them to ranges of a key in scratch files."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray

from blockpredict.config.quantities import parse_bytes
from blockpredict.machine.devices import worker_count, workers_per_job
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import state_folder
from blockpredict.storage.files import stopping_if_unwritable

Rows = NDArray[Any]  # of a structured dtype
_MEMORY_ON_UNKNOWN_NODES = 2 * 2**30
_COPIES = 8  # of a batch that fit in the memory: for sorting, the caller's work and other `Ranges`
_MOST_PARTS, _SAMPLES_PER_PART = 32, 16


@dataclass(frozen=True)
class Scratch:
    """What one block of work may use: so many bytes of memory, and a folder for the rest."""

    memory: float
    folder: Path | None = None
    check: Callable[[], None] = lambda: None  # is called now and then, and raises to cancel

    @classmethod
    def of(cls, plan: Plan, check: Callable[[], None] = lambda: None) -> "Scratch":
        """Return `segment.memory`, or half of a worker's, with the run folder."""
        segment, workers = plan.config.segment, plan.config.workers
        if segment and segment.memory:
            memory = parse_bytes(segment.memory)
        elif workers.memory:
            memory = parse_bytes(workers.memory) // (2 * workers_per_job(workers))
        elif workers.on_this_host:
            memory = psutil.virtual_memory().total // (2 * worker_count(workers))
        else:
            memory = _MEMORY_ON_UNKNOWN_NODES
        return cls(memory, state_folder(plan), check)

    def new_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self.folder)

    def rows(self, bytes_each: int) -> int:
        """Return how many things of this size fit."""
        return max(1, int(min(self.memory, 2**62) // bytes_each))


class Ranges:
    """Takes rows in any order, and yields them once, in batches that are sorted by a key.

    The key is an integer field. All rows of a key come in one batch, in the order in which they
    were added. Only that can make a batch larger than an eighth of the memory, and no batch is
    empty. Rows that fit need no file. The files have no names, so a kill leaves none behind.
    """

    def __init__(self, dtype: DTypeLike, key: str, scratch: Scratch) -> None:
        self._dtype, self._key, self._scratch = np.dtype(dtype), key, scratch
        self._most = scratch.rows(_COPIES * self._dtype.itemsize)
        self._held: list[Rows] = []
        self._file: IO[bytes] | None = None
        self._count, self._ends = 0, np.zeros(0, self._dtype[key])

    def __len__(self) -> int:
        return self._count

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def add(self, rows: Rows) -> None:
        """Take rows of its dtype. The caller must not change them afterwards."""
        assert rows.dtype == self._dtype
        self._count += len(rows)
        self._held.append(rows)
        if self._file or self._count > self._most:
            self._spill()

    def __iter__(self) -> Iterator[Rows]:
        self._scratch.check()
        if self._file is None:
            if self._count:
                yield self._sorted(joined(self._taken(), self._dtype))
            return
        with self._file as file:
            file.seek(0)
            fits = self._count <= self._most or self._ends[0] == self._ends[1]
            parts = [] if fits else self._parts(file)
            if fits:
                yield self._sorted(np.fromfile(file, self._dtype))
        for part in parts:
            yield from part

    def _taken(self) -> list[Rows]:
        held, self._held = self._held, []
        return held

    def _sorted(self, rows: Rows) -> Rows:
        return rows.take(rows[self._key].argsort(kind="stable"))

    def _spill(self) -> None:
        with stopping_if_unwritable():
            self._file = self._file or self._scratch.new_file()
            for rows in filter(len, self._taken()):
                keys = np.concatenate([self._ends, rows[self._key]])
                self._ends = np.array([keys.min(), keys.max()])
                self._file.write(rows.tobytes())
            self._file.flush()

    def _parts(self, file: IO[bytes]) -> list["Ranges"]:
        """Share out the file's rows among ranges of about equal counts."""
        count, size = (
            min(_MOST_PARTS, 1 + 3 * self._count // (2 * self._most)),
            self._dtype.itemsize,
        )
        places = np.linspace(0, self._count - 1, count * _SAMPLES_PER_PART).astype(np.int64)
        sample = b"".join(os.pread(file.fileno(), size, size * at) for at in places.tolist())
        keys = np.sort(np.frombuffer(sample, self._dtype)[self._key])
        # The lowest key gets a range of its own, so that each part is smaller than the whole.
        bounds = np.union1d(keys[_SAMPLES_PER_PART::_SAMPLES_PER_PART], self._ends[:1] + 1)
        parts = [Ranges(self._dtype, self._key, self._scratch) for _ in range(len(bounds) + 1)]
        while len(rows := np.fromfile(file, self._dtype, self._most)):
            self._scratch.check()
            which = bounds.searchsorted(rows[self._key], "right").astype(np.uint8)
            cuts = np.bincount(which, minlength=len(parts)).cumsum()[:-1]
            shares = np.split(rows.take(which.argsort(kind="stable")), cuts)
            for part, share in zip(parts, shares, strict=True):
                if len(share):
                    part.add(share)
                    part._spill()
        return parts


class Tape:
    """Arrays that are read back in the order in which they were appended, any number of times.

    Beyond an eighth of the memory they go to a file, which has no name.
    """

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._bytes = scratch, 0
        self._held: list[NDArray[Any]] = []
        self._stored: list[tuple[tuple[int, ...], np.dtype[Any]]] = []
        self._file: IO[bytes] | None = None

    def __bool__(self) -> bool:
        return bool(self._held or self._stored)

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    @property
    def is_in_a_file(self) -> bool:
        return self._file is not None

    def append(self, array: NDArray[Any]) -> None:
        self._held.append(array)
        self._bytes += array.nbytes
        if self._bytes * _COPIES > self._scratch.memory:
            with stopping_if_unwritable():
                self._file = self._file or self._scratch.new_file()
                for each in self._held:
                    self._file.write(np.ascontiguousarray(each).ravel().view(np.uint8).data)
                    self._stored.append((each.shape, each.dtype))
                self._file.flush()
            self._held.clear()

    def __iter__(self) -> Iterator[NDArray[Any]]:
        yield from self._held
        if self._file:
            self._file.seek(0)
            for shape, dtype in self._stored:
                yield np.fromfile(self._file, dtype, math.prod(shape)).reshape(shape)


def in_batches(arrays: Iterable[NDArray[Any]], most: int) -> Iterator[NDArray[Any]]:
    """Yield the rows of all arrays, `most` at a time. A batch may be a view of one of them."""
    held: list[NDArray[Any]] = []
    count = 0
    for rows in arrays:
        while taken := min(len(rows), most - count):
            held.append(rows[:taken])
            rows, count = rows[taken:], count + taken
            if count == most:
                batch, held, count = held[0] if len(held) == 1 else np.concatenate(held), [], 0
                yield batch
    if held:
        batch, held = np.concatenate(held), []
        yield batch


def joined(parts: list[Rows], dtype: np.dtype[Any]) -> Rows:
    """Concatenate rows as bytes, which is several times as fast as field by field."""
    plain = np.dtype((np.void, dtype.itemsize))
    return np.concatenate([np.zeros(0, plain), *(part.view(plain) for part in parts)]).view(dtype)


def first_of_each(keys: NDArray[Any]) -> NDArray[np.intp]:
    """Return where each run of equal keys begins, as `np.add.reduceat` takes it."""
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    return np.flatnonzero(is_first)
