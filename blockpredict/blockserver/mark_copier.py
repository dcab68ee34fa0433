"""Copying daisy's done marks, which cover a whole round, to the stages that they belong to."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np


class MarkRange(NamedTuple):
    """A stage's file of done marks, and where its blocks are in the round."""

    file: str
    first: int
    blocks: int


class MarkCopier:
    """Adds to each stage's file the marks that daisy has set since the last copy."""

    def __init__(self, tracking_folder: Path, ranges: Sequence[MarkRange]) -> None:
        self._source, self._ranges = tracking_folder / "done/c/0", ranges
        self._firsts = [each.first for each in ranges]
        self._copied = np.zeros(max((r.first + r.blocks for r in ranges), default=0), bool)

    def copy(self) -> dict[str, OSError]:
        """Return the error of each file that can't be written."""
        if not self._source.exists():
            return {}
        done = np.fromfile(self._source, np.uint8, len(self._copied)) != 0
        new = np.flatnonzero(done & ~self._copied[: len(done)])
        errors = {}
        for each, begin in zip(self._ranges, new.searchsorted(self._firsts), strict=True):
            if begin < len(new) and new[begin] < each.first + each.blocks:
                own = new[begin : new.searchsorted(each.first + each.blocks)]
                try:
                    _set_bytes(each.file, own - each.first)
                    self._copied[own] = True
                except OSError as error:
                    errors[each.file] = error
        return errors


def _set_bytes(file: str, positions: np.ndarray) -> None:
    low, length = int(positions[0]), int(positions[-1] - positions[0]) + 1
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
    with os.fdopen(descriptor, "r+b") as opened:
        opened.seek(low)
        marks = np.frombuffer(opened.read(length).ljust(length, b"\0"), np.uint8).copy()
        marks[positions - low] = 1
        opened.seek(low)
        opened.write(marks.data)
