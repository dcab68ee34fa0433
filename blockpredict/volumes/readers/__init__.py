"""A reader for each format. A reader and its library are imported only when needed."""

import importlib
import re
from dataclasses import replace
from pathlib import Path

from blockpredict.config import is_url
from blockpredict.errors import VolumeError
from blockpredict.volumes.readers.folders import CONTAINERS, Folder, arrays_below, choose_among
from blockpredict.volumes.stored import ArrayFiles, StoredArray, file_stamp

# By suffix. Each module has `open_file(file, inner)`; `inner` is the rest of the path.
FILE_READERS = {
    "hdf5": (".h5", ".hdf", ".hdf5"),
    "tiff": (".tif", ".tiff", ".btf", ".tf8", ".ptif", ".svs", ".ndpi", ".scn", ".qptiff"),
    "png": (".png",),
    "npy": (".npy",),
    "mrc": (".mrc", ".mrcs", ".rec", ".st", ".map"),
    "nifti": (".nii", ".nii.gz"),
    "imaris": (".ims",),
    "zeiss": (".czi",),
    "nikon": (".nd2",),
    "leica": (".lif",),
}
# Tried in turn, before a folder is taken as sections.
# Each module has `open_folder(folder)`, which returns None for another format.
FOLDER_READERS = ("zarr_arrays", "n5", "precomputed")

_ARCHIVES = (".zip", ".ozx", ".tar", ".tgz", ".gz", ".7z")
_SUPPORTED = (
    "zarr, N5, precomputed, HDF5, TIFF, PNG, .npy, MRC, NIfTI, Imaris, CZI, ND2, LIF "
    "or a folder of sections"
)


def split_at_file(path: str) -> tuple[Path | None, str]:
    """Split `a.h5/volumes/raw` into the file (None if there is none) and the path inside it."""
    whole = Path(path)
    for candidate in (whole, *whole.parents):
        if candidate.is_file():
            return candidate, "/".join(whole.relative_to(candidate).parts)
    return None, ""


def is_pattern(path: Path) -> bool:
    """Return whether the path ends in a glob pattern, like `sections/raw_*.tif`."""
    return any(mark in path.name for mark in "*?") and not path.exists()


def file_reader_of(file: Path) -> str | None:
    name = file.name.lower()
    return next((reader for reader, ends in FILE_READERS.items() if name.endswith(ends)), None)


def plain_location(location: str) -> str:
    """Remove neuroglancer's format prefix, such as `precomputed://`, from a URL."""
    return re.sub(r"^(precomputed|n5|zarr[23]?)://(?=(https?|gs|s3)://)", "", location)


def open_stored(location: str, gaps: str | None = None) -> StoredArray:
    """Open a path or URL with the reader for its format. `gaps` is for sections."""
    location = plain_location(location)
    file, inner = (None, "") if is_url(location) else split_at_file(location)
    if file:
        return _open_file(file, inner)
    folder = Folder(location)
    for name in FOLDER_READERS:
        reader = importlib.import_module(f"{__name__}.{name}")
        stored: StoredArray | None = reader.open_folder(folder)
        if stored:
            return stored
    sections = importlib.import_module(f"{__name__}.sections")
    stack: StoredArray | None = sections.open_sections(folder, gaps)
    if stack:
        return stack
    raise _no_array_error(folder)


def _open_file(file: Path, inner: str) -> StoredArray:
    if name := file_reader_of(file):
        stored: StoredArray = importlib.import_module(f"{__name__}.{name}").open_file(file, inner)
        list_files = stored.list_files or (lambda: ArrayFiles((str(file),)))
        return replace(stored, stamp=lambda: file_stamp(file), list_files=list_files)
    if file.suffix.lower() in _ARCHIVES:
        raise VolumeError("is an archive. Unpack it, and give the path of what it holds.")
    raise VolumeError(
        f"is a file of no known format. Give {_SUPPORTED}, or read it with a `factory`."
    )


def _no_array_error(folder: Folder) -> VolumeError:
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
            return VolumeError(f"is a group, not an array. {choose_among(arrays)}")
        return VolumeError(f"holds no array. Give {_SUPPORTED}.")
    for container in folder.local.parents:
        if container.suffix.lower() in CONTAINERS and (arrays := arrays_below(container)):
            return VolumeError(f"does not exist. {container} holds: {', '.join(arrays[:20])}.")
    return VolumeError("does not exist. Correct the path.")
