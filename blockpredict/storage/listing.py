"""Listings of files with their sizes and times, which say where an edit may be."""

import contextlib
import io
import os
import stat
import struct
import time
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import imagecodecs
import numpy as np
import xxhash
from numpy.typing import NDArray

from blockpredict.storage.files import replace_file

# A file that is younger than its clock's tick can be written again with no new time.
_FINE_TICK_NS, _COARSE_TICK_NS = 10_000_000, 2_000_000_000
_UNSETTLED = 0
_ABSENT = (FileNotFoundError, NotADirectoryError)
_STATUS = struct.Struct("<Qqdq")
_ANY_NAME = "surrogateescape"
_FILES_PER_REPORT = 4096

# The number of a root, and a path below it. A root that is a file has the empty path.
FileKey = tuple[int, str]


@dataclass(frozen=True)
class Listing:
    """The files below some roots, each with a hash of its name, size, times and inode."""

    names: bytes = b""  # for each file: its root's number, a colon, its path and a null byte
    signatures: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))

    @classmethod
    def of(
        cls,
        roots: Sequence[str],
        paths: Mapping[int, Sequence[str]] | None = None,
        counted: Callable[[int], None] = lambda _: None,
        trusts_young: bool = False,
    ) -> "Listing":
        """List the files. Below a root whose number is in `paths`, look only at those.

        `counted` is told now and then how many there are so far, and may raise to give up.
        With `trusts_young`, a file that was written a moment ago counts like any other.
        """
        names, signatures, now = bytearray(), array("Q"), time.time_ns()
        for number, root in enumerate(roots):
            wanted = (paths or {}).get(number)
            for path, found in _files_below(root) if wanted is None else _files_at(root, wanted):
                name, changed = f"{number}:{path}\0".encode(errors=_ANY_NAME), found.st_ctime_ns
                tick = _FINE_TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS
                status = _STATUS.pack(found.st_ino, found.st_size, found.st_mtime, changed)
                names += name
                signatures.append(
                    xxhash.xxh3_64_intdigest(name + status)
                    if trusts_young or abs(now - changed) > tick
                    else _UNSETTLED
                )
                if not len(signatures) % _FILES_PER_REPORT:
                    counted(len(signatures))
        return cls(bytes(names), np.frombuffer(signatures, np.uint64))

    @classmethod
    def read(cls, file: Path) -> "Listing | None":
        """Return None if the file is missing or damaged."""
        try:
            content = io.BytesIO(imagecodecs.zstd_decode(file.read_bytes()))
            signatures = np.load(content)
        except (OSError, ValueError, EOFError, imagecodecs.ZstdError):
            return None
        return cls(content.read(), signatures)

    def write(self, file: Path) -> None:
        """Store it. A listing that a crash loses only makes the next search read more."""
        np.save(content := io.BytesIO(), self.signatures)
        content.write(self.names)
        replace_file(file, bytes(imagecodecs.zstd_encode(content.getvalue(), level=1)))

    @property
    def digest(self) -> str | None:
        """A hash of the whole listing, or None if a file is too young for it to prove anything."""
        if (self.signatures == _UNSETTLED).any():
            return None
        return xxhash.xxh3_128_hexdigest(np.sort(self.signatures).data)

    def differences(self, other: "Listing") -> set[FileKey]:
        """Return the files that only one of the two has, or that may differ between them."""
        if self.digest and self.digest == other.digest:
            return set()
        return {*self._not_in(other), *other._not_in(self)}

    def _not_in(self, other: "Listing") -> Iterator[FileKey]:
        is_same = np.isin(self.signatures, other.signatures) & (self.signatures != _UNSETTLED)
        ends = np.r_[-1, np.flatnonzero(np.frombuffer(self.names, np.uint8) == 0)]
        for index in np.flatnonzero(~is_same):
            number, _, path = self.names[ends[index] + 1 : ends[index + 1]].partition(b":")
            yield int(number), path.decode(errors=_ANY_NAME)


def _files_below(root: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file's path below the root. Hidden folders, such as a run's, are left out."""
    pending: list[tuple[str, tuple[int, ...]]] = []
    with contextlib.suppress(*_ABSENT):
        found = os.stat(root)  # noqa: PTH116 (Path is several times slower)
        if stat.S_ISDIR(found.st_mode):
            pending.append(("", (found.st_ino,)))
        else:
            yield "", found
    while pending:
        prefix, above = pending.pop()
        with contextlib.suppress(*_ABSENT), _entries_of(f"{root}/{prefix}") as entries:
            for entry in entries:
                try:
                    found = entry.stat()
                except _ABSENT:
                    continue
                if not stat.S_ISDIR(found.st_mode):
                    yield prefix + entry.name, found
                elif entry.name[0] != "." and found.st_ino not in above:  # a link may lead up
                    pending.append((f"{prefix}{entry.name}/", (*above, found.st_ino)))


@contextlib.contextmanager
def _entries_of(folder: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    """Scan a folder by its descriptor, so that its path is not resolved again for each file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with os.scandir(descriptor) as entries:
            yield entries
    finally:
        os.close(descriptor)


def _files_at(root: str, paths: Sequence[str]) -> Iterator[tuple[str, os.stat_result]]:
    for path in paths:
        try:
            yield path, os.stat(f"{root}/{path}")  # noqa: PTH116
        except _ABSENT:
            continue
