"""Listings of files with their sizes and times, which say where an edit may be."""

import io
import os
import stat
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import xxhash
from numpy.typing import NDArray

from blockpredict.storage.files import replace_file

# A file that is younger than its clock's tick can be written again with no new time.
_FINE_TICK_NS, _COARSE_TICK_NS = 10_000_000, 2_000_000_000
_UNSETTLED = 0
_FILES_PER_REPORT = 4096

# The number of a root, and a path below it. A root that is a file has the empty path.
FileKey = tuple[int, str]


@dataclass(frozen=True)
class Listing:
    """The files below some roots, each with a hash of its name, its size and its times."""

    names: bytes = b""  # for each file: its root's number, a colon, its path and a null byte
    signatures: NDArray[np.uint64] = np.zeros(0, np.uint64)  # noqa: RUF009 (never changed)

    @classmethod
    def of(
        cls,
        roots: Sequence[str],
        wants: Callable[[FileKey], bool] | None = None,
        counted: Callable[[int], None] = lambda _: None,
    ) -> "Listing":
        """List the files. `wants` chooses files and folders, and `counted` may raise to give up."""
        names, signatures, now = bytearray(), array("Q"), time.time_ns()
        for number, root in enumerate(roots):
            for path, found in _files_below(number, root, wants):
                name, changed = os.fsencode(f"{number}:{path}\0"), found.st_ctime_ns
                tick = _FINE_TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS
                text = b"%b%d %d %d" % (name, found.st_size, found.st_mtime_ns, changed)
                names += name
                signatures.append(
                    xxhash.xxh3_64_intdigest(text) if abs(now - changed) > tick else _UNSETTLED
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
            yield int(number), os.fsdecode(path)


def _files_below(
    number: int, root: str, wants: Callable[[FileKey], bool] | None
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file's path below the root. Hidden folders, such as a run's, are left out."""
    if (found := _status(root)) is None:
        return
    if not stat.S_ISDIR(found.st_mode):
        yield "", found
        return
    pending: list[tuple[str, tuple[int, ...]]] = [("", (found.st_ino,))]
    while pending:
        prefix, above = pending.pop()
        with os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                path = prefix + entry.name
                if (wants and not wants((number, path))) or (found := _status(entry)) is None:
                    continue
                if not stat.S_ISDIR(found.st_mode):
                    yield path, found
                elif entry.name[0] != "." and found.st_ino not in above:  # a link may lead up
                    pending.append((f"{path}/", (*above, found.st_ino)))


def _status(path: str | os.DirEntry[str]) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 (Path is several times slower)
    except (FileNotFoundError, NotADirectoryError):
        return None
