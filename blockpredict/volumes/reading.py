"""Opening a path or URL with the reader that `tables.FORMATS` has for it."""

from dataclasses import replace
from pathlib import Path

from blockpredict import tables
from blockpredict.errors import VolumeError
from blockpredict.storage.locations import is_pattern, is_url, plain_location, split_at_file
from blockpredict.volumes.folders import CONTAINERS, InputFolder, arrays_below, choose_among
from blockpredict.volumes.stored import ArrayFiles, StoredArray, file_signature

_ARCHIVES = (".zip", ".ozx", ".tar", ".tgz", ".gz", ".7z")


def open_stored(location: str, gaps: str | None = None) -> StoredArray:
    """Open a path or URL with the reader for its format. `gaps` is for sections."""
    location = plain_location(location)
    file, inner = (None, "") if is_url(location) else split_at_file(location)
    if file:
        return _open_file(file, inner)
    folder = InputFolder(location)
    for row in tables.FORMATS.values():
        if row.reader and not row.suffixes:
            stored: StoredArray | None = tables.load(row.reader)(folder)
            if stored:
                return stored
    from blockpredict.volumes.sections import open_sections  # slow to import

    if stored := open_sections(folder, gaps):
        return stored
    raise _no_array_error(folder)


def _open_file(file: Path, inner: str) -> StoredArray:
    if (name := tables.file_format(file)) and (reader := tables.FORMATS[name].reader):
        stored: StoredArray = tables.load(reader)(file, inner)
        list_files = stored.list_files or (lambda: ArrayFiles((str(file),)))
        return replace(stored, signature=lambda: file_signature(file), list_files=list_files)
    if file.suffix.lower() in _ARCHIVES:
        raise VolumeError("is an archive. Unpack it, and give the path of what it holds.")
    raise VolumeError(
        f"is a file of no known format. Give {_supported()}, or read it with a `factory`."
    )


def _supported() -> str:
    titles = (row.title for row in tables.FORMATS.values() if row.reader)
    return f"{', '.join(titles)} or a folder of sections"


def _no_array_error(folder: InputFolder) -> VolumeError:
    """Build the error that explains why no reader could open a folder."""
    if folder.refusal:
        return VolumeError(
            f"is missing, or access is denied ({folder.refusal}).\n"
            "Check the path and your credentials."
        )
    if folder.local is None:
        return VolumeError(
            "holds no zarr, N5 or precomputed array. Check the address; for a group, add the "
            "array's name. Other formats are read only from a file system."
        )
    if is_pattern(folder.local):
        return VolumeError("matches no TIFF or PNG file. Correct the path.")
    if folder.local.is_dir():
        if arrays := arrays_below(folder.local):
            error = VolumeError(f"is a group, not an array. {choose_among(arrays)}")
            return error.offering("input.path", arrays)
        return VolumeError(f"holds no array. Give {_supported()}.")
    for container in folder.local.parents:
        if container.suffix.lower() in CONTAINERS and (arrays := arrays_below(container)):
            return VolumeError(f"does not exist. {container} holds: {', '.join(arrays[:20])}.")
    return VolumeError("does not exist. Correct the path.")
