"""Reading a dataset in an HDF5 file."""

import errno
import re
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.volumes.array_like import from_object
from blockpredict.volumes.folders import choose_among
from blockpredict.volumes.stored import CACHE_BYTES, ArrayFiles, StoredArray

_CACHE_SLOTS = 100_003  # a prime, well above the number of chunks that fit


def open_file(file: Path, inner: str) -> StoredArray:
    handle = open_hdf5(file)
    try:
        dataset = _dataset(handle, inner)
        files = checked_files(dataset, handle, set())
        stored = replace(
            from_object(dataset),
            format="hdf5",
            close=handle.close,
            list_files=lambda: listed(files),
        )
        if _was_never_written(dataset):
            warning = f"was never written to, so it reads as {dataset.fillvalue}. Check the file"
            stored = replace(stored, warnings=(warning,))
        return _as_bigdataviewer(stored, handle, inner)
    except BaseException:
        handle.close()
        raise


def open_hdf5(file: Path) -> h5py.File:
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
    if node is None and isinstance(link := handle.get(inner, getlink=True), h5py.ExternalLink):
        raise VolumeError(f"is a link to {link.filename}{link.path}, which is missing. Restore it.")
    names: list[str] = []
    (handle if node is None else node).visititems(
        lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None
    )
    if node is None:
        raise VolumeError(f"does not exist. The file holds: {', '.join(names[:20]) or 'nothing'}.")
    if not names:
        raise VolumeError("is a group with no dataset in it. Correct the path.")
    error = VolumeError(f"is a group, not a dataset. {choose_among(names)}")
    raise error.offering("input.path", names)


def check_filters(dataset: h5py.Dataset) -> None:
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        code, _, _, name = properties.get_filter(index)
        if not h5py.h5z.filter_avail(code):
            raise VolumeError(
                f"is compressed with the HDF5 filter {code} {name.decode()[:40]}, which is not "
                "installed. Install hdf5plugin, and set HDF5_PLUGIN_PATH to its plugins folder."
            )


def listed(files: set[str | None]) -> ArrayFiles | None:
    return None if None in files else ArrayFiles(tuple(sorted(map(str, files))))


def checked_files(
    dataset: h5py.Dataset, opened: h5py.File, seen: set[tuple[Path, str]]
) -> set[str | None]:
    """Return the files that a dataset is read from, with None for any that only HDF5 can find.

    Refuse a virtual dataset with a missing source, which HDF5 would read as the fill value.
    """
    check_filters(dataset)
    files = {None if dataset.external or dataset.file != opened else opened.filename}
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        file = _source_file(Path(dataset.file.filename), source.file_name)
        if (file, source.dset_name) in seen:
            continue
        seen.add((file, source.dset_name))
        fault = f"is a virtual dataset whose source {source.dset_name} in {file}"
        try:
            handle = h5py.File(file, "r")
        except OSError as error:
            raise VolumeError(f"{fault} can't be opened ({error}). Restore it.") from error
        with handle:
            if not isinstance(part := handle.get(source.dset_name), h5py.Dataset):
                raise VolumeError(f"{fault} is missing. Restore it.")
            files |= checked_files(part, handle, seen)
    return files


def _source_file(virtual: Path, source: str) -> Path:
    """Find a virtual dataset's source file, searching in the same order as HDF5."""
    if source == ".":
        return virtual.resolve()
    name = Path(source)
    relative = Path(name.name) if name.is_absolute() else name
    places = (virtual.parent / name, virtual.parent / relative, relative)
    for place in (*places, virtual.resolve().parent / relative):
        if place.exists():
            return place.resolve()
    raise VolumeError(f"is a virtual dataset whose source {name} is missing. Restore it.")


def _was_never_written(dataset: h5py.Dataset) -> bool:
    if dataset.chunks:
        return not dataset.id.chunk_iter(lambda _: True)  # stops at the first
    return not (dataset.is_virtual or dataset.external or dataset.id.get_storage_size())


def _as_bigdataviewer(stored: StoredArray, handle: h5py.File, inner: str) -> StoredArray:
    """Add BigDataViewer's metadata and true dtype, if this is one of that program's arrays."""
    path = re.fullmatch(r"t\d+/(s(\d+))/(\d+)/cells", inner)
    if not path or f"{path[1]}/resolutions" not in handle:
        return stored
    setup, xml = handle[path[1]], Path(handle.filename).with_suffix(".xml")
    view = {
        "setup": int(path[2]),
        "level": int(path[3]),
        "resolutions": setup["resolutions"][...].tolist(),
        "xml": xml.read_bytes() if xml.is_file() else None,
    }
    group = f"{handle.filename}/{inner.rsplit('/', 2)[0]}"
    stored = replace(
        stored,
        attributes={**stored.attributes, "bigdataviewer": view},
        levels=lambda: [f"{group}/{n}/cells" for n in range(1, len(setup["resolutions"]))],
    )
    # Before it had `dataType`, every image was uint16, with its bits stored as int16.
    if stored.dtype.name != "int16" or "dataType" in setup.attrs:
        return stored
    signed = stored.read
    return replace(
        stored, dtype=np.dtype("uint16"), read=lambda slices: signed(slices).astype("uint16")
    )
