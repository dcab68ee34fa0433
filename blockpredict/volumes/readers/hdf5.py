"""A dataset in an HDF5 file."""

import errno
from dataclasses import replace
from pathlib import Path

import h5py

from blockpredict.errors import VolumeError
from blockpredict.volumes.readers.array_like import from_object
from blockpredict.volumes.readers.folders import choose_among
from blockpredict.volumes.stored import CACHE_BYTES, StoredArray

_CACHE_SLOTS = 100_003  # a prime, well above the number of chunks that fit


def open_file(file: Path, inner: str) -> StoredArray:
    handle = _open(file)
    try:
        dataset = _dataset(handle, inner)
        _check_filters(dataset)
        _check_sources(dataset)
        return replace(from_object(dataset), format="hdf5", close=handle.close)
    except BaseException:
        handle.close()
        raise


def _open(file: Path) -> h5py.File:
    """Open for reading, with HDF5's lock against writers if the file system has locks."""
    cache = {"rdcc_nbytes": CACHE_BYTES, "rdcc_nslots": _CACHE_SLOTS}
    try:
        return h5py.File(file, "r", **cache)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return h5py.File(file, "r", locking=False, **cache)


def _dataset(handle: h5py.File, inner: str) -> h5py.Dataset:
    node = handle.get(inner or "/")
    if isinstance(node, h5py.Dataset):
        return node
    names: list[str] = []
    (handle if node is None else node).visititems(
        lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None
    )
    if node is None:
        raise VolumeError(f"does not exist. The file holds: {', '.join(names[:20]) or 'nothing'}.")
    if not names:
        raise VolumeError("is a group with no dataset in it. Correct the path.")
    raise VolumeError(f"is a group, not a dataset. {choose_among(names)}")


def _check_filters(dataset: h5py.Dataset) -> None:
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        code, _, _, name = properties.get_filter(index)
        if not h5py.h5z.filter_avail(code):
            raise VolumeError(
                f"is compressed with the HDF5 filter {code} {name.decode()[:40]}, which is not "
                "installed. Install hdf5plugin, and set HDF5_PLUGIN_PATH to its plugins folder."
            )


def _check_sources(dataset: h5py.Dataset) -> None:
    """HDF5 reads the part of a virtual dataset whose file is missing as the fill value."""
    folder = Path(dataset.file.filename).parent
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        name = Path(source.file_name)
        # The places where HDF5 looks.
        if not any(path.exists() for path in (name, folder / name, folder / name.name)):
            raise VolumeError(f"is a virtual dataset whose source {name} is missing. Restore it.")
