"""The demo's folder: a volume of cells, a trained model and two configs."""

import json
import tempfile
from pathlib import Path
from typing import Any

import zarr
from numpy.typing import NDArray

from blockpredict.errors import RefusedError, describe
from blockpredict.tools.demo.cells import Cells, make_cells

_SHIPPED = ("unet.py", "unet.safetensors", "config.yaml", "cells.yaml")
# File names alone can't tell a demo from a user's own project with a unet.py and a config.yaml.
_MARKER = ".blockpredict-demo"
_PLACEMENT: dict[str, Any] = {
    "voxel_size": [8, 8, 8],
    "resolution": [8, 8, 8],
    "offset": [0, 0, 0],
    "axis_names": ["z", "y", "x"],
    "units": ["nm", "nm", "nm"],
}


def write_demo(folder: Path) -> Path:
    """Write the demo's missing files into `folder`, and return the path of its config.

    Existing files are not changed, so a user's edits survive a second call.
    """
    try:
        _claim(folder)
        _write_shipped(folder)
        _write_volume(folder / "cells.zarr")
    except OSError as error:
        raise RefusedError(
            f"Can't write the demo to {folder}: {describe(error)}\nName another folder."
        ) from error
    return folder / "config.yaml"


def _claim(folder: Path) -> None:
    if (folder / _MARKER).exists():
        return
    if folder.exists() and not folder.is_dir():
        raise RefusedError(f"{folder} is a file. Name a new or empty folder for the demo.")
    folder.mkdir(parents=True, exist_ok=True)
    if other := next(folder.iterdir(), None):
        raise RefusedError(
            f"{folder} is not a demo folder, and already holds files such as {other.name}.\n"
            "Name a new or empty folder for the demo."
        )
    (folder / _MARKER).write_text("`blockpredict demo` made this folder, and may add to it.\n")


def _write_shipped(folder: Path) -> None:
    for name in _missing(folder, _SHIPPED):
        with _staging(folder) as stage:
            Path(stage, name).write_bytes(Path(__file__).with_name(name).read_bytes())
            Path(stage, name).rename(folder / name)


def _write_volume(container: Path) -> None:
    container.mkdir(exist_ok=True)
    if not any((container / name).exists() for name in (".zgroup", "zarr.json")):
        (container / ".zgroup").write_text(json.dumps({"zarr_format": 2}))
    if names := _missing(container, Cells._fields):
        cells = make_cells()
        for name in names:
            with _staging(container) as stage:
                _write_array(Path(stage, name), getattr(cells, name))
                Path(stage, name).rename(container / name)


def _write_array(path: Path, data: NDArray[Any]) -> None:
    zarr.create_array(path, data=data, chunks=(48, 96, 96), zarr_format=2, attributes=_PLACEMENT)


def _missing(folder: Path, names: tuple[str, ...]) -> list[str]:
    # By listing, since `exists` is false for a dangling link.
    present = {path.name for path in folder.iterdir()}
    return [name for name in names if name not in present]


def _staging(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Make a temporary folder to write in. Files are renamed into place from there.

    Otherwise a later call would keep a half-written file, taking it for the user's own.
    """
    return tempfile.TemporaryDirectory(prefix=".partial-", dir=folder)
