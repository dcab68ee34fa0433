"""The demos' folders: synthetic data with its true labels, a trained net and a config."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from blockpredict.errors import RefusedError, describe
from blockpredict.tools.demo.cells import Cells, make_cells, make_neurons

_HERE = Path(__file__).parent
_UNET = (_HERE / "unet.py", _HERE / "unet.safetensors")
# File names alone can't tell a demo from a user's own project with a unet.py and a config.yaml.
_MARKER = ".blockpredict-demo"
_PLACEMENT: dict[str, Any] = {
    "voxel_size": [8, 8, 8],
    "resolution": [8, 8, 8],
    "offset": [0, 0, 0],
    "axis_names": ["z", "y", "x"],
    "units": ["nm", "nm", "nm"],
}


def write_demo(folder: Path, name: str | None = None) -> Path:
    """Write the missing files of a tutorial, or of the plain demo, and return its config's path.

    Existing files are not changed, so a user's edits survive a second call.
    """
    try:
        _claim(folder, name)
        _WRITERS[name](folder)
        if name:
            _copy(folder, *(_HERE / "tutorials" / name).iterdir())
    except OSError as error:
        raise RefusedError(
            f"Can't write the demo to {folder}: {describe(error)}\nName another folder."
        ) from error
    return folder / "config.yaml"


def _write_plain(folder: Path) -> None:
    _copy(folder, *_UNET, _HERE / "config.yaml", _HERE / "cells.yaml")
    _write_volume(folder / "cells.zarr", make_cells, {name: name for name in Cells._fields})


def _write_neurons(folder: Path) -> None:
    _copy(folder, *_UNET)
    _write_volume(folder / "em.zarr", make_neurons, {"raw": "raw", "truth": "cells"})


def _write_cells(folder: Path) -> None:
    import tifffile

    from blockpredict.tools.demo.culture import make_culture

    def write(data: NDArray[Any], path: Path) -> None:
        pixel = {"PhysicalSizeX": 0.8, "PhysicalSizeY": 0.8}
        tifffile.imwrite(path, data, metadata={"axes": "CYX"[-data.ndim :], **pixel}, photometric=1)

    for name, data in zip(("culture.ome.tif", "truth.ome.tif"), make_culture(), strict=True):
        _add(folder / name, partial(write, data))


def _write_scan(folder: Path) -> None:
    import nibabel

    from blockpredict.tools.demo.scan import SPACING, make_scan

    (z, y, x), (ct, labels) = SPACING, make_scan()
    for name, data in (("ct.nii.gz", ct), ("truth.nii.gz", labels)):
        image = nibabel.Nifti1Image(data.T, np.diag([-x, -y, z, 1]))  # LPS, as scanners store it
        image.header.set_xyzt_units("mm")
        _add(folder / name, image.to_filename)


_WRITERS = {
    None: _write_plain,
    "neurons": _write_neurons,
    "cells": _write_cells,
    "scan": _write_scan,
}
TUTORIALS = list(filter(None, _WRITERS))


def _claim(folder: Path, name: str | None) -> None:
    marker = folder / (f"{_MARKER}-{name}" if name else _MARKER)
    if marker.exists():
        return
    if folder.exists() and not folder.is_dir():
        raise RefusedError(f"{folder} is a file. Name a new or empty folder for the demo.")
    folder.mkdir(parents=True, exist_ok=True)
    if other := next(folder.iterdir(), None):
        raise RefusedError(
            f"{folder} is not a folder of this demo, and holds files such as {other.name}.\n"
            "Name a new or empty folder for the demo."
        )
    marker.write_text("`blockpredict demo` made this folder, and may add to it.\n")


def _copy(folder: Path, *sources: Path) -> None:
    for source in sources:
        if source.is_dir():  # not with `copytree`, which would keep a read-only install's modes
            (folder / source.name).mkdir(exist_ok=True)
            _copy(folder / source.name, *source.iterdir())
        else:
            _add(folder / source.name, partial(shutil.copyfile, source))


def _write_volume(container: Path, make: Callable[[], Cells], fields: Mapping[str, str]) -> None:
    """Write arrays, by their names, from these fields of what `make` returns."""

    def write(field: str, path: Path) -> None:
        data, chunks = getattr(made(), field), (48, 96, 96)
        zarr.create_array(path, data=data, chunks=chunks, zarr_format=2, attributes=_PLACEMENT)

    made = cache(make)
    container.mkdir(exist_ok=True)
    if not any((container / name).exists() for name in (".zgroup", "zarr.json")):
        (container / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
    for name, field in fields.items():
        _add(container / name, partial(write, field))


def _add(path: Path, write: Callable[[Path], object]) -> None:
    """Write `path`, unless something is there, even a dangling link.

    It is renamed into place, or a later call would take a half-written file for the user's own.
    """
    if not (path.exists() or path.is_symlink()):
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as stage:
            write(Path(stage, path.name))
            Path(stage, path.name).rename(path)
