"""Recognising output paths that are named like a file of a format other than zarr."""

# Endings that are also likely names of arrays, such as `.raw`, `.map` and `.rec`, are left out.
_SUFFIXES = {
    "TIFF": (".tif", ".tiff", ".btf", ".tf2", ".tf8"),
    "HDF5": (".h5", ".hdf", ".hdf5", ".he5"),
    "NIfTI": (".nii", ".nii.gz"),
    "MRC": (".mrc", ".mrcs", ".mrc.gz"),
    "NRRD": (".nrrd", ".nhdr"),
    "MetaImage": (".mha", ".mhd"),
    "DICOM": (".dcm",),
    "NetCDF": (".nc",),
    "NumPy": (".npy", ".npz"),
    "PNG": (".png",),
    "JPEG": (".jpg", ".jpeg", ".jp2"),
    "Imaris": (".ims",),
    "CZI": (".czi",),
    "ND2": (".nd2",),
    "LIF": (".lif",),
    "ZIP": (".zip", ".ozx"),
}


def other_format_of(path: str) -> str | None:
    """Return the file format that a path is named like: HDF5 for `a.h5` and for `a.h5/affs`."""
    parts = path.lower().split("/")
    for name, suffixes in _SUFFIXES.items():
        if parts[-1].endswith(suffixes):
            return name
    # In `sample.h5/out.zarr/affs`, the user asks for zarr, and `sample.h5` is just a folder.
    if any(part.endswith(".zarr") for part in parts):
        return None
    return "HDF5" if any(part.endswith(_SUFFIXES["HDF5"]) for part in parts) else None
