"""Refusing output paths that would overwrite an input, the model or another array."""

import itertools
import os
from pathlib import Path

from blockpredict.config import Config, is_url, key_of
from blockpredict.errors import OutputError
from blockpredict.jobs.stored import Stored
from blockpredict.outputs.existing import (
    check_writable,
    container_groups,
    is_same_place,
    parents_of,
    read_metadata,
)
from blockpredict.outputs.other_formats import why_not_zarr
from blockpredict.outputs.store import store_of
from blockpredict.storage.locations import plain_location
from blockpredict.storage.zarr import multiscales_of
from blockpredict.volumes.opening import storage_root
from blockpredict.volumes.stored import Ancestor, level_in


def check_destinations(config: Config) -> None:
    """Raise `OutputError` unless every output and the run folder are safe to write."""
    keyed = {
        f"{key_of('output', index, len(config.output))}.path": output
        for index, output in enumerate(config.output)
    }
    outputs = {key: output.blocks_path for key, output in keyed.items()}
    sources = {key_of("input", i, len(config.input)): s for i, s in enumerate(config.input)}
    volumes = [
        (f"the {key}", place)
        for key, source in [*sources.items(), ("mask", config.mask), *config.measured.items()]
        if source
        for location in source.paths
        for place in places_of(location)
    ]
    model = config.model
    model_files = (
        [model.file, (model.factory or "").rpartition(":")[0], *model.weights] if model else []
    )
    exports = [(key, o.path) for key, o in keyed.items() if o.is_exported and o.format != "table"]
    exports += [(f"output.{key}", p) for o in config.output for key, p in o.extra_paths.items()]
    places = [*exports, *outputs.items()]
    for key, path in places:
        for name, other in volumes:
            if _contains(path, other) or _is_inside_volume(path, other):
                _refuse_overlap(key, path, name, other)
        for other in filter(None, model_files):
            if Path(other).is_absolute() and _contains(path, other):
                _refuse_overlap(key, path, "the model", other)
    for key, file in exports:
        check_writable(os.path.dirname(file), f"the folder of {key}")  # noqa: PTH120 (text)
        if _contains(file, str(config.run_folder)):
            _refuse_overlap(key, file, "run_dir", str(config.run_folder))
    for key, path in outputs.items():
        check_writable(path, key)
        for parent, metadata in container_groups(path).items():
            if metadata and metadata.get("node_type") != "group":
                _refuse_overlap(key, path, "another array", parent)
            image = Ancestor(
                path.removeprefix(f"{parent}/"), (metadata or {}).get("attributes", {})
            )
            if level_in(image):
                _refuse_overlap(key, path, "a level of an OME-Zarr image", parent)
        if not store_of(keyed[key]).is_zarr:
            continue
        if any(part.lower().endswith(".n5") for part in path.split("/")):
            raise OutputError(f"{key} is {path}, but outputs are zarr, not N5. Use a .zarr folder.")
        if (advice := why_not_zarr(path)) and not _was_started(config, path):
            raise OutputError(f"{key} is {path}, but {advice}")
    for (key, path), (name, other) in itertools.permutations(places, 2):
        if _contains(path, other):
            _refuse_overlap(key, path, name, other)
    check_writable(str(config.run_folder), "run_dir")
    for name, other in volumes:
        if _is_inside_volume(str(config.run_folder), other):
            raise OutputError(f"run_dir is {config.run_folder}, inside {name}. Choose another.")


def _was_started(config: Config, path: str) -> bool:
    """Whether an earlier run has an output at this path."""
    stored = Stored.read(config)
    planned = [output.blocks_path for output in stored.plan.outputs] if stored.plan else []
    found = [o.blocks_path for o, f in zip(config.output, stored.outputs, strict=True) if f.record]
    return path in planned + found


def _is_inside_volume(path: str, volume: str) -> bool:
    """Whether a path is in a volume's folder, other than in the `labels` of an OME-Zarr image."""
    if not _contains(volume, path):
        return False
    parents = parents_of(path if is_url(path) else os.path.realpath(path))
    images = [parent.removesuffix("/labels") for parent in parents if parent.endswith("/labels")]
    return not any(_contains(volume, image) and _is_image(image) for image in images)


def _is_image(location: str) -> bool:
    metadata = read_metadata(location) or {}
    return metadata.get("node_type") == "group" and bool(multiscales_of(metadata["attributes"]))


def places_of(location: str) -> list[str]:
    """Return the paths that hold a volume, including folders that it links to."""
    try:
        root = storage_root(location)
    except OSError:  # opening it will say why
        root = None
    if root is None:
        return [plain_location(location)]
    # The levels of an image are often links to arrays elsewhere. An array may have millions of
    # files, and no levels.
    has_levels = os.access(root, os.R_OK) and root.is_dir() and not (root / ".zarray").exists()
    links = [entry.path for entry in os.scandir(root) if entry.is_symlink()] if has_levels else []
    if (labels := str(root / "labels")) in links and _is_image(str(root)):
        links.remove(labels)
    return [str(root), *filter(os.path.isdir, links)]


def _contains(outer: str, inner: str) -> bool:
    if is_url(outer) or is_url(inner):
        return f"{inner}/".startswith(f"{outer}/")
    folder, path = Path(os.path.realpath(outer)), Path(os.path.realpath(inner))
    return any(is_same_place(part, folder) for part in (path, *path.parents))


def _refuse_overlap(key: str, path: str, name: str, other: str) -> None:
    raise OutputError(
        f"{key} is {path}, which overlaps {name}, {other}. Nothing was changed. "
        "Give the output a path of its own, such as prediction.zarr/affs."
    )
