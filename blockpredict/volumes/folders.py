"""Reading the files of chunked formats from a local folder or a URL, and listing arrays."""

import itertools
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorstore as ts

from blockpredict.config import is_url
from blockpredict.errors import VolumeError, describe
from blockpredict.storage.folder import DamagedMetadataError, Folder
from blockpredict.storage.kvstores import kvstore_spec, storage_context
from blockpredict.volumes.stored import Ancestor, Attributes, file_signature, level_in

CONTAINERS = (".zarr", ".n5")

_MAX_LEVELS = 16  # of a pyramid
_LEVELS_UP = 3
_LEVELS_DOWN = 5
_MAX_LISTED = 20
_MAX_SEARCHED = 2000
_CACHE_BYTES = 64 << 20  # for the chunks that a block shares with the next
# S3 answers 403 for unknown keys, and 400 for a bad token or another region's signature.
_REJECTION = re.compile(r"^PERMISSION_DENIED|http_response_code='40[013]'")


class InputFolder(Folder):
    """A folder that others wrote, whose links may be broken and whose bucket may be public."""

    def __init__(self, location: str, context: ts.Context | None = None) -> None:
        super().__init__(location, context or storage_context(_CACHE_BYTES))
        self.local = None if is_url(location) else Path(location)
        self.refusal: str | None = None
        self._address, mark, query = (location, "", "") if self.local else location.partition("?")
        self._query = mark + query

    @property
    def name(self) -> str:
        return posixpath.basename(self._address)

    def child(self, path: str) -> "InputFolder":
        return InputFolder(self.below(path), self.context)

    def below(self, path: str) -> str:
        return f"{self._address}/{path.strip('/')}{self._query}"

    def parent(self) -> "InputFolder | None":
        above = posixpath.dirname(self._address)
        if above == self._address or above.endswith(":") or not above:
            return None
        return InputFolder(above + self._query, self.context)

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if it is absent or access to it is denied."""
        if link := self.dangling_link(name):
            raise VolumeError(link)
        try:
            return self.fetch(name)
        except ValueError as error:
            # A bucket that may not be listed answers 403 for a file that is merely absent.
            if self.local or not str(error).startswith("PERMISSION_DENIED"):
                raise
            self.refusal = describe(error)[:200]
            return None

    def fetch(self, name: str) -> bytes | None:
        """Return a file's content, or None only if it is certainly absent."""
        if self.local and not (self.local / name).is_file():
            if link := self.dangling_link(name):
                raise OSError(f"The array {link}")
            return None
        try:
            result = self.store.read(name).result()
        except ValueError as error:
            is_rejected = _REJECTION.search(str(error)) and self.location.startswith("s3://")
            if not is_rejected or (unsigned := self._read_anonymously(name)) is None:
                raise
            result = unsigned
        return result.value if result.state == "value" else None

    def _read_anonymously(self, name: str) -> ts.KvStore.ReadResult | None:
        """Read with no keys, and go on so if that works. A public bucket rejects unknown keys."""
        context = storage_context(_CACHE_BYTES, aws_credentials={"type": "anonymous"})
        store = ts.KvStore.open(kvstore_spec(self.location), context=context).result()
        try:
            result = store.read(name).result()
        except ValueError:
            return None
        self.context, self.store = context, store
        return result

    def has(self, name: str) -> bool:
        return (self.local / name).is_file() if self.local else self.read(name) is not None

    def dangling_link(self, name: str) -> str | None:
        """Return a message if the file, or a folder above it, is a broken symbolic link."""
        if self.local is None:
            return None
        for part in (Path(name), *Path(name).parents[:-1]):
            path = self.local / part
            if path.exists():
                break
            if path.is_symlink():
                return (
                    f"has a broken symbolic link: {path} -> {path.readlink()}. "
                    "Mount or fetch what it points to."
                )
        return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        try:
            return super().read_json(name)
        except DamagedMetadataError as error:
            if (self.read(name) or b"").strip() == b"null":  # as good as no attributes
                return {}
            raise VolumeError(
                f"has a damaged file {self._address}/{name} ({error.__cause__}). Restore it."
            ) from error

    def signature(self, name: str) -> object:
        """Return a value that changes when a metadata file is replaced.

        For a URL it is the content alone, since mirrors may disagree on the date.
        """
        if self.local:
            return file_signature(self.local / name), (self.local / name).read_bytes()
        if (content := self.read(name)) is None:
            raise FileNotFoundError(name)
        return content

    def open(self, driver: str, **spec: Any) -> ts.TensorStore:
        spec |= {"driver": driver, "kvstore": kvstore_spec(self.location)}
        # An input does not change during a run, so a cached chunk needs no second request.
        spec |= {"recheck_cached_data": False}
        return ts.open(spec, read=True, context=self.context).result()

    def ancestors(
        self, attributes_of: Callable[["InputFolder"], Attributes]
    ) -> tuple[Ancestor, ...]:
        """Return the nearest parent groups, of both the given path and its resolved form."""
        starts = [self]
        if self.local and self.local.resolve() != self.local:
            starts.append(InputFolder(str(self.local.resolve()), self.context))
        found = []
        for folder in starts:
            path = ""
            for _ in range(_LEVELS_UP):
                parent = folder.parent()
                if parent is None:
                    break
                path = posixpath.join(folder.name, path).rstrip("/")
                found.append(Ancestor(path, attributes_of(parent), parent.location))
                if parent.name.lower().endswith(CONTAINERS):
                    break
                folder = parent
        return tuple(found)

    def levels(self, ancestors: Sequence[Ancestor]) -> list[str]:
        """Return where its pyramid's levels may be: as OME-Zarr lists them, or s1 after s0."""
        address = self._address.rstrip("/")
        for ancestor in ancestors:
            if found := level_in(ancestor):
                root = address.removesuffix(f"/{ancestor.path}")
                return [f"{root}/{level['path']}{self._query}" for level in found[0]["datasets"]]
        if numbered := re.fullmatch(r"(.*)/s(\d+)", address):
            numbers = range(int(numbered[2]) + 1, _MAX_LEVELS)
            return [f"{numbered[1]}/s{number}{self._query}" for number in numbers]
        return []


def group_attributes(folder: InputFolder) -> Attributes:
    if node := folder.read_json("zarr.json"):
        return dict(node.get("attributes") or {})
    return folder.read_json(".zattrs") or {}


def zarr_signature(
    folder: InputFolder, is_format_3: bool, attributes: Attributes
) -> Callable[[], object]:
    """Return a function whose result changes when the array is replaced.

    It includes the `blockpredict` attribute of the array, or of its image, because a run that
    replaces its output first removes the run id there.
    """
    name, record = "zarr.json" if is_format_3 else ".zarray", attributes.get("blockpredict")
    owner = folder.parent() if isinstance(record, dict) and "level_of" in record else folder
    if not record or owner is None:
        return lambda: folder.signature(name)
    return lambda: (folder.signature(name), group_attributes(owner).get("blockpredict"))


def arrays_below(root: Path) -> list[str]:
    folders = itertools.islice(_walk(root, _LEVELS_DOWN), _MAX_SEARCHED)
    return [str(folder.relative_to(root)) for folder, is_array in folders if is_array]


def choose_among(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > _MAX_LISTED else ""
    return f"Add one of these to the path: {', '.join(names[:_MAX_LISTED])}{more}"


def _walk(root: Path, depth: int) -> Iterator[tuple[Path, bool]]:
    for folder in sorted(root.glob("[!.]*/")):
        is_array = _is_array(folder)
        yield folder, is_array
        if not is_array and depth > 1:
            yield from _walk(folder, depth - 1)


def _is_array(folder: Path) -> bool:
    markers = {".zarray": b"", "zarr.json": b'"data_type"', "attributes.json": b'"dataType"'}
    return any(
        (folder / name).is_file() and marker in (folder / name).read_bytes()
        for name, marker in markers.items()
    )
