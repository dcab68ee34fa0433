"""Which blocks are done or masked. Completion is read from here alone."""

import contextlib
import io
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from blockpredict.plans.plan import Plan
from blockpredict.runfolder.folder import RunFolder, replace_file

Flags = NDArray[np.bool_]


class Marks:
    """A byte per block. daisy keeps its own; a run in one process keeps others beside them."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self._state, self._plan = folder.state(plan), plan
        self._masked: dict[int, Flags] = {}
        self.levels = range(len(plan.levels))

    def start(self, masked: Flags) -> None:
        self._state.mkdir(parents=True, exist_ok=True)
        packed = io.BytesIO()
        np.save(packed, np.packbits(masked))
        replace_file(self._state / "masked.npy", packed.getvalue(), durable=True)
        self._masked.clear()

    def exist(self) -> bool:
        """Whether the record of masked blocks is there and whole."""
        return self._read_masked() is not None

    def were_lost(self, level: int) -> bool:
        """Whether no file of done marks is there."""
        return not any(file.exists() for file in self._files(level))

    def take_over_from_server(self, level: int) -> None:
        """Move daisy's marks into our own file, so that daisy starts each round afresh.

        A full disk can leave daisy's folder in a state that it refuses to open.
        """
        if self.tracking_path(level).exists():
            self.replace_done(level, self.done(level))
            shutil.rmtree(self.tracking_path(level))

    def replace_done(self, level: int, done: Flags) -> None:
        replace_file(self._files(level)[1], done.tobytes(), durable=True)

    def tracking_path(self, level: int) -> Path:
        return self._state / f"s{level}"

    def masked(self, level: int) -> Flags:
        if level not in self._masked:
            if level:
                self._masked[level] = ~self.above(level - 1, ~self.masked(level - 1))
            else:
                stored = self._read_masked()
                if stored is None:  # the next run writes it again
                    return np.zeros(len(self._plan.grid()), bool)
                self._masked[level] = stored
        return self._masked[level]

    def done(self, level: int) -> Flags:
        done = np.zeros(len(self._plan.grid(level)), bool)
        for file in self._files(level):  # daisy's first: its marks only ever move to the other
            with contextlib.suppress(FileNotFoundError):
                stored = np.fromfile(file, np.uint8, len(done))
                done[: len(stored)] |= stored != 0
        return done

    def left(self, level: int) -> Flags:
        return ~(self.done(level) | self.masked(level))

    def is_complete(self) -> bool:
        return self.exist() and not any(self.left(level).any() for level in self.levels)

    def above(self, level: int, flags: Flags) -> Flags:
        """The blocks of the next level that are made from any of these."""
        cells = flags.reshape(self._plan.grid(level).counts)
        for axis, factor in enumerate(self._plan.levels[level + 1].factors):
            cells = np.logical_or.reduceat(cells, np.arange(0, cells.shape[axis], factor), axis)
        return cells.ravel()

    def mark_done(self, level: int, index: int) -> None:
        """For a run that has no block server."""
        _set(self._files(level)[1], [index], b"\1")

    def clear(self, level: int, flags: Flags) -> None:
        """With the pyramid above them, which goes first. Only while no scheduler runs."""
        if level + 1 in self.levels:
            self.clear(level + 1, self.above(level, flags))
        self.clear_level(level, flags)

    def clear_level(self, level: int, flags: Flags) -> None:
        """Mark these blocks as not done, and no others."""
        for file in filter(Path.exists, self._files(level)):
            _set(file, np.flatnonzero(flags).tolist(), b"\0", durable=True)

    def _files(self, level: int) -> tuple[Path, Path]:
        return self.tracking_path(level) / "done/c/0", self._state / f"s{level}.serial"

    def _read_masked(self) -> Flags | None:
        try:
            packed = np.load(self._state / "masked.npy")
        except (FileNotFoundError, ValueError, EOFError):
            return None
        return np.unpackbits(packed, count=len(self._plan.grid())).view(bool)


def _set(file: Path, indices: Iterable[int], value: bytes, durable: bool = False) -> None:
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        for index in indices:
            os.pwrite(descriptor, value, index)
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
