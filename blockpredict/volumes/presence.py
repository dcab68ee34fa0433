"""Detecting that an array was moved, deleted or replaced while it was being read."""

import numpy as np

from blockpredict.errors import StopRunError
from blockpredict.volumes.stored import Slices, StoredArray

_MAX_REREADS = 4


class WatchedArray:
    """Reads a stored array, and raises once it is gone or replaced.

    Every chunk of a renamed array reads as the fill value. So where a chunk may be absent, two
    reads must agree, with the array seen in its place between them and after them.
    """

    def __init__(self, stored: StoredArray, name: str) -> None:
        self._stored, self._name = stored, name
        self._first_signature = self._signature()

    def read(self, slices: Slices) -> np.ndarray:
        voxels = self._stored.read(slices)
        self._check()
        reread = self._stored.reread
        if reread is None or (part := self._blank_part(slices, voxels)) is None:
            return voxels
        stored_part = tuple(
            slice(whole.start + own.start, whole.start + own.stop)
            for whole, own in zip(slices, part, strict=True)
        )
        for _ in range(_MAX_REREADS):
            again = reread(stored_part)
            self._check()
            if np.array_equal(again, voxels[part], equal_nan=again.dtype.kind == "f"):
                return voxels
            voxels[part] = again
        raise self._stop("keeps changing")

    def _blank_part(self, slices: Slices, voxels: np.ndarray) -> Slices | None:
        """Return the bounding box of the chunks in `voxels` that hold only the fill value."""
        edges = [
            np.r_[0, np.arange(side - s.start % side, length, side), length]
            for s, side, length in zip(
                slices, self._stored.chunks or self._stored.shape, voxels.shape, strict=True
            )
        ]

        def box(first: np.ndarray, last: np.ndarray) -> Slices:
            rows = zip(edges, first, last, strict=True)
            return tuple(slice(int(edge[a]), int(edge[b + 1])) for edge, a, b in rows)

        cells = np.argwhere(self._is_fill(voxels[np.ix_(*(edge[:-1] for edge in edges))]))
        if any(self._is_fill(voxels[box(cell, cell)]).all() for cell in cells):
            return box(cells.min(0), cells.max(0))
        return None

    def _is_fill(self, voxels: np.ndarray) -> np.ndarray:
        fill = self._stored.fill_value
        flags: np.ndarray = np.isnan(voxels) if np.isnan(fill) else voxels == fill
        return flags

    def _signature(self) -> object:
        try:
            return self._stored.signature()
        except (FileNotFoundError, NotADirectoryError) as error:
            raise self._stop("was moved or deleted") from error

    def _check(self) -> None:
        if self._signature() != self._first_signature:
            raise self._stop("was replaced or rewritten")

    def _stop(self, what: str) -> StopRunError:
        return StopRunError(
            f"{self._name} {what} while in use. Restore it, then run the same command again."
        )
