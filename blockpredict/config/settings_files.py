"""The files that a factory's `args` name, and that decide what its model computes."""

import functools
import glob
import itertools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from blockpredict.config.arguments import as_location, texts_in
from blockpredict.storage.locations import is_url

_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".xml")
# Libraries in other languages open some of these unseen.
_VALUES = (".npy", ".npz", ".h5", ".hdf5", ".mat", ".pkl", ".safetensors", ".onnx", ".tif", ".tiff")
_CODE = (".py", ".pyc", ".so")
_LOG = re.compile(r"(?<![a-z])log(s|file|dir|ging)?(?![a-z])", re.IGNORECASE)
_JOB = re.compile(rb"""\b(output|steps)["']?\s*:""")
_MOST_ENTRIES = 32  # a folder with more holds data, and not one model's settings
_MOST_BYTES = 2**26
_watchers: list["SettingsFiles"] = []


class SettingsFiles:
    """Tells a model's settings from its logs, by what the factory does with each file.

    A file counts if the factory reads it. One that is only read later, or unseen, counts by its
    suffix, unless its key or its name says `log`. One that the factory writes never counts.
    """

    def __init__(
        self, args: dict[str, Any], workdir: str | None, more: tuple[str, ...] = ()
    ) -> None:
        """`more` has further suffixes that count, also in a named folder."""
        places = ((key, as_location(text, workdir)) for key, text in texts_in(args))
        self._by_suffix = functools.partial(_by_suffix, more=more)
        self._named = [(key, Path(place)) for key, place in places if _may_be_path(place)]
        self._read, self._written = set[str](), set[str]()
        self.created_any = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the files that this process opens."""
        if self._named:
            _listen()
        _watchers.append(self)
        try:
            yield
        finally:
            _watchers.remove(self)

    def note(self, path: str, flags: int) -> None:
        real = os.path.realpath(path)
        # By both paths, since a named folder may hold links.
        paths = [os.path.abspath(path), real]  # noqa: PTH100 (it must not follow links)
        if not any(_is_under(each, named) for each in paths for _, named in self._named):
            return
        is_written = flags & (os.O_WRONLY | os.O_RDWR)
        (self._written if is_written else self._read).add(real)
        self.created_any |= bool(flags & (os.O_TRUNC | os.O_EXCL) and not os.path.lexists(real))

    def digests(self) -> list[str]:
        """Hash the files' contents, in the order of their paths."""
        return [_digest(file) for file in self.files()]

    def sources(self) -> list[Path]:
        """Return the hashed files, and the named folders in which some were found by suffix."""
        folders = [
            path for key, path in self._named if path.is_dir() and self._by_suffix(key, path)
        ]
        return self.files() + folders

    def files(self) -> list[Path]:
        read = {file for file in self._read if not _is_code(Path(file))}
        unseen = {
            os.path.realpath(f) for key, path in self._named for f in self._by_suffix(key, path)
        }
        files = map(Path, sorted((read | unseen) - self._written))
        return [file for file in files if file.is_file() and os.access(file, os.R_OK)]


@functools.cache
def _listen() -> None:
    """Add an audit hook. Python can't remove one, so it is added once, and only if needed."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _watchers and event == "open" and not isinstance(args[0], int):
            for watcher in list(_watchers):
                watcher.note(os.fsdecode(args[0]), args[2])

    sys.addaudithook(hook)


def _may_be_path(place: str) -> bool:
    """Whether a file or folder has this path, or this path and a suffix."""
    if is_url(place) or place == "/":
        return False
    return os.path.exists(place) or any(glob.iglob(f"{glob.escape(place)}.*"))  # noqa: PTH110, PTH207 (Path's raise on long text)


def _is_under(path: str, named: Path) -> bool:
    return path == str(named) or path.startswith((f"{named}/", f"{named}."))


def _is_code(file: Path) -> bool:
    """Whether a file is read for an import, and so perhaps only once in a process."""
    return file.suffix in _CODE or "site-packages" in file.parts or "__pycache__" in file.parts


def _by_suffix(key: str, path: Path, more: tuple[str, ...]) -> list[Path]:
    """Return a named file, or the files of a small named folder, that look like settings."""
    if _LOG.search(f"{key} {path.name}") or not os.access(path, os.R_OK):
        return []
    if not path.is_dir():
        return [path] if path.suffix.lower() in _SETTINGS + _VALUES + more else []
    entries = list(itertools.islice(path.iterdir(), _MOST_ENTRIES + 1))
    files = [f for f in entries if f.suffix.lower() in _SETTINGS + more and not _LOG.search(f.name)]
    files = [file for file in files if file.is_file() and os.access(file, os.R_OK)]
    # A folder with a job's config in it is the project's, and gains files as work goes on.
    is_project = any(_JOB.search(_head(file)) for file in files if file.suffix in (".yaml", ".yml"))
    return [] if is_project or len(entries) > _MOST_ENTRIES else files


def _head(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(min(_MOST_BYTES, file.stat().st_size))


def _digest(file: Path) -> str:
    """Hash a file. Of a large one, such as a checkpoint or a dataset, only its size and start."""
    return f"{file.stat().st_size} {xxhash.xxh3_128_hexdigest(_head(file))}"
