"""A checksum of each block, recorded before the block is written."""

import uuid

import numpy as np
from numpy.typing import NDArray

from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.storage.files import append_durably

_ENTRY = np.dtype([("stage", "<u4"), ("index", "<u4"), ("checksum", "<u8")])


class Checksums:
    """A job's checksums. Each writer has its own file, as appends from two hosts may overlap."""

    def __init__(self, folder: RunFolder, plan: Plan, device: str = "cpu") -> None:
        self._folder = folder.state(plan) / "checksums"
        self._file = self._folder / f"{device}-{uuid.uuid4().hex}.bin"

    def devices(self) -> set[str]:
        """The kinds of device that have computed blocks, each with a rounding of its own."""
        return {file.name.partition("-")[0] for file in self._folder.glob("*.bin")}

    def record(self, stage: int, index: int, checksum: int) -> None:
        append_durably(self._file, np.array((stage, index, checksum), _ENTRY).tobytes())

    def read(self, stage: int) -> "Recorded":
        files = self._folder.glob("*.bin")
        parts = [np.fromfile(f, _ENTRY, f.stat().st_size // _ENTRY.itemsize) for f in files]
        entries = np.concatenate([np.empty(0, _ENTRY), *parts])
        entries = entries[entries["stage"] == stage]
        return Recorded(entries[entries["index"].argsort()])


class Recorded:
    """The checksums of one stage, by block."""

    def __init__(self, entries: NDArray[np.void]) -> None:
        self._indices, self._checksums = entries["index"].astype(np.int64), entries["checksum"]

    def __bool__(self) -> bool:
        return bool(len(self._indices))

    @property
    def blocks(self) -> list[int]:
        """Every block that has a checksum."""
        return [int(index) for index in np.unique(self._indices)]

    def of(self, index: int) -> list[int]:
        """Return a block's checksums: several, if it was written more than once."""
        begin, end = np.searchsorted(self._indices, [index, index + 1])
        return [int(checksum) for checksum in self._checksums[begin:end]]
