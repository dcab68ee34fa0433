"""Inspecting what already exists at an output's path. Nothing here writes."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from blockpredict.config import is_url
from blockpredict.errors import OutputError, describe
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.units import canonical_unit
from blockpredict.outputs.metadata import array_metadata
from blockpredict.outputs.provenance import ATTRIBUTE
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder

METADATA_FILES = (".zarray", ".zgroup", "zarr.json", ".zattrs")
LEVEL_NAME = re.compile(r"s\d+")
# A chunk, a folder of chunks, or what an interrupted write of one left.
CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*(\..*__lock.*)?")
# Our lock and run folder, and what a crash leaves of metadata, are not content.
_NO_CONTENT = re.compile(r"\.blockpredict.*|\.zattrs|\.DS_Store|(\.z\w+|zarr\.json)\..*__lock.*")


@dataclass(frozen=True)
class Existing:
    """What was found at an output's path, with its zarr metadata if it has any."""

    kind: Literal["nothing", "array", "image", "other"]  # an image has levels, and we wrote it
    metadata: dict[str, Any] | None = None

    @property
    def record(self) -> dict[str, Any]:
        """The `blockpredict` attribute, or {} if there is none."""
        found = self.metadata["attributes"].get(ATTRIBUTE) if self.metadata else None
        return found if isinstance(found, dict) else {}

    @property
    def run_id(self) -> str | None:
        return self.record.get("run_id")

    def is_output(self, plan: Plan, index: int) -> bool:
        """Return whether the run of `plan` wrote this, as its output number `index`."""
        return self.run_id == plan.run_id and self.record.get("output") == index

    @property
    def file_shape(self) -> list[int]:
        """The shape that one file holds: a chunk, or a shard if the array is sharded."""
        assert self.metadata
        return file_shape(self.metadata)

    def file_shape_in_3d(self, ndim: int) -> Triple:
        return triple([1, *self.file_shape[-ndim:]][-3:])


def file_shape(metadata: dict[str, Any]) -> list[int]:
    return list(metadata.get("chunks") or metadata["chunk_grid"]["configuration"]["chunk_shape"])


def read_metadata(location: str) -> dict[str, Any] | None:
    try:
        if is_url(location) or Path(location).is_dir():
            return Folder(location).zarr_metadata()
    except (ValueError, OSError, TypeError) as error:
        raise unreadable(location, error) from error
    return None


def unreadable(location: str, error: Exception) -> OutputError:
    return OutputError(
        f"Can't read what is at {location}: {describe(error)}\n"
        "Check the path and your access to it, or choose another output path."
    )


def is_same_place(one: str | Path, other: str | Path) -> bool:
    """Return whether two paths are one file, even through links, bind mounts or letter case."""
    try:
        return str(one) == str(other) or Path(one).samefile(other)
    except OSError:
        return False


def inspect_output(path: str, run_folder: Path) -> Existing:
    """Classify what is at an output's path. Locks and the run folder don't count as content."""
    metadata = read_metadata(path)
    if metadata and metadata.get("node_type") == "array":
        return Existing("array", metadata)
    if metadata and ATTRIBUTE in metadata["attributes"]:
        return Existing("image", metadata)
    return Existing("nothing" if is_empty(path, run_folder) else "other", metadata)


def is_empty(path: str, run_folder: Path) -> bool:
    if not is_url(path) and os.path.lexists(path) and not Path(path).is_dir():
        return False
    towards_run = str(run_folder).removeprefix(f"{path}/").partition("/")[0]
    return all(name == towards_run or _NO_CONTENT.fullmatch(name) for name in names_in(path))


def names_in(location: str) -> set[str]:
    try:
        if is_url(location):
            keys = Folder(location).store.list().result()
            return {key.decode().partition("/")[0] for key in keys}
        return {e.name for e in Path(location).iterdir()} if Path(location).is_dir() else set()
    except (ValueError, OSError) as error:
        raise unreadable(location, error) from error


def holds_data(path: str) -> bool:
    """Return whether an array has at least one chunk file."""
    if is_url(path):
        return any(CHUNK_NAME.fullmatch(name) for name in names_in(path))
    entries = (Path(path, name) for name in names_in(path) if CHUNK_NAME.fullmatch(name))
    return any(
        entry.is_file() or any(files for _, _, files in os.walk(entry, followlinks=True))
        for entry in entries
    )


def writing_fault(path: str, metadata: dict[str, Any]) -> str | None:
    """Return why workers can't write to an array, such as a codec that tensorstore lacks."""
    try:
        Folder(path).open_array(metadata["zarr_format"])
    except ValueError as error:
        return describe(error)
    return None


def mismatches(found: dict[str, Any], plan: Plan, output: OutputPlan) -> list[str]:
    """List how an array differs from the planned one. A missing attribute is no difference."""
    wanted = array_metadata(plan, output, 0)
    try:
        dtype = np.dtype(found.get("dtype") or found.get("data_type", "absent")).name
    except TypeError:
        dtype = str(found.get("dtype") or found.get("data_type"))
    pairs = {
        "shape": (found.get("shape"), wanted["shape"]),
        "dtype": (dtype, output.dtype),
        "fill value": (found.get("fill_value"), 0),
    }
    for name in ("offset", "resolution", "voxel_size", "axes", "axis_names", "units"):
        if found["attributes"].get(name) is not None:
            pairs[name] = found["attributes"][name], wanted["attributes"][name]
    return [
        f"{name} is {theirs}, but the run needs {ours}"
        for name, (theirs, ours) in pairs.items()
        if not _same(name, theirs, ours)
    ]


def _same(name: str, theirs: Any, ours: Any) -> bool:
    if name == "units":
        listed = theirs if isinstance(theirs, list) else [theirs]
        symbols = {canonical_unit(str(unit)) for unit in listed}
        return not ours[-1] or symbols <= {None, *ours}
    if not isinstance(ours, list) or not isinstance(theirs, list) or len(theirs) != len(ours):
        return bool(theirs == ours)
    if name.startswith("ax"):  # a channel axis has many names, and funlib calls unnamed ones d0, d1
        return all(
            a == b or (b[0] == "c" and a not in tuple("zyxt")) or re.fullmatch(r"d\d", str(a))
            for a, b in zip(theirs, ours, strict=True)
        )
    return all(
        isinstance(a, int | float) and math.isclose(a, b, rel_tol=1e-12, abs_tol=1e-12)
        for a, b in zip(theirs, ours, strict=True)
    )


def parents_of(path: str) -> list[str]:
    """Return a path's parents, nearest first, up to the bucket or the root."""
    if not is_url(path):
        return [str(parent) for parent in Path(path).parents]
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) - 1, 3, -1)]


def container_groups(path: str) -> dict[str, dict[str, Any] | None]:
    """Return the folders between an output and its container's root, with their metadata."""
    parents = parents_of(path)
    roots = [i for i, parent in enumerate(parents) if parent.lower().endswith(".zarr")]
    if roots or is_url(path):
        return {parent: read_metadata(parent) for parent in parents[: roots[0] + 1 if roots else 0]}
    present = next(i for i, parent in enumerate(parents) if os.path.lexists(parent))
    if parents[present].endswith("/labels"):  # an image's; locking the output may have made it
        present += read_metadata(parents[present + 1]) is not None
    if read_metadata(parents[present]) is None:
        return {}
    return {parent: read_metadata(parent) for parent in parents[: present + 1]}


def check_writable(path: str, key: str) -> None:
    if is_url(path):
        return
    nearest = next(
        folder for folder in (Path(path), *Path(path).parents) if os.path.lexists(folder)
    )
    if not os.access(nearest, os.W_OK | os.X_OK) or not nearest.is_dir():
        raise OutputError(
            f"{key} is {path}, but {nearest} is not a folder that you can write to. "
            "Choose another place."
        )
