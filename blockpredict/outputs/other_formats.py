"""Recognising output paths that are named like a file of a format other than zarr."""

from blockpredict import tables

# Those that `tables.FORMATS` lacks, since they can't be read either.
_UNREAD = {
    "TIFF": (".tf2",),
    "HDF5": (".he5",),
    "MRC": (".mrc.gz",),
    "NRRD": (".nrrd", ".nhdr"),
    "MetaImage": (".mha", ".mhd"),
    "DICOM": (".dcm",),
    "NetCDF": (".nc",),
    "NumPy": (".npz",),
    "JPEG": (".jpg", ".jpeg", ".jp2"),
    "ZIP": (".zip", ".ozx"),
}
_LIKELY_NAMES_OF_ARRAYS = (".map", ".rec", ".st")


def why_not_zarr(path: str) -> str | None:
    """If a path is named like a file of another format, say what to write instead."""
    title = _named_format(path)
    files = {
        row.title: suffixes
        for row in tables.FORMATS.values()
        if row.exporter and (suffixes := row.output_suffixes or row.suffixes)
    }
    if title in files:
        return (
            f"a {title} output must be a local file, not a folder, and end in "
            f"{' or '.join(files[title])}. Use a path such as prediction{files[title][0]}."
        )
    return title and (
        f"outputs are zarr, precomputed or one file ({', '.join(files)}), not {title} files. "
        "Use a path such as prediction.zarr/affs."
    )


def _named_format(path: str) -> str | None:
    """Return the file format that a path is named like: HDF5 for `a.h5` and for `a.h5/affs`."""
    *folders, name = path.lower().split("/")
    if title := _format_of(name):
        return title
    # In `sample.h5/out.zarr/affs`, the user asks for zarr, and `sample.h5` is just a folder.
    is_zarr = any(part.endswith(".zarr") for part in (*folders, name))
    return "HDF5" if not is_zarr and "HDF5" in map(_format_of, folders) else None


def _format_of(name: str) -> str | None:
    known = [*((row.title, row.suffixes) for row in tables.FORMATS.values()), *_UNREAD.items()]
    titles = (title for title, suffixes in known if name.endswith(suffixes))
    return None if name.endswith(_LIKELY_NAMES_OF_ARRAYS) else next(titles, None)
