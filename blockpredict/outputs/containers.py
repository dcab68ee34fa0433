"""The zarr groups around an output, which other jobs may be writing to at the same time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blockpredict.config import is_url
from blockpredict.errors import OutputError, StopRunError
from blockpredict.outputs.existing import container_groups, parents_of
from blockpredict.outputs.metadata import group_metadata
from blockpredict.plans import OutputPlan
from blockpredict.storage.folder import DamagedMetadataError, Folder

_LOCK_NAME = ".blockpredict.group.lock"
_STALE_LOCK_SECONDS = 20


def create_groups(output: OutputPlan) -> None:
    """Create the output's missing parent groups. Refuse one that has the other zarr format."""
    for group, metadata in reversed(container_groups(output.blocks_path).items()):
        if metadata is None:
            folder = Folder(group)
            with group_lock(group):
                if (metadata := folder.zarr_metadata()) is None:
                    metadata = group_metadata(output.zarr_format, {})
                    folder.write_zarr_metadata(metadata)
        if metadata["zarr_format"] != output.zarr_format:
            raise OutputError(
                f"Another job has just created {group} with zarr format "
                f"{metadata['zarr_format']}, but {output.blocks_path} was planned with format "
                f"{output.zarr_format}, and a container has one format. Run again without "
                "zarr_format and shard, or write to a new container."
            )


def update_consolidated(output: OutputPlan) -> None:
    """Update the output's entries in each group that has consolidated metadata.

    zarr lists and opens such a group's members from that copy alone. `zarr.consolidate_metadata`
    would read the whole container, and fail at any member that it can't parse.
    """
    try:
        _update_consolidated(output)
    except DamagedMetadataError as error:
        fix = "Restore it"
        if error.file.endswith("/.zmetadata"):  # only a copy of the other metadata files
            fix = "Delete it, or rebuild it with zarr.consolidate_metadata"
        raise StopRunError(f"{error}.\n{fix}. The same command then resumes the run.") from error


def _update_consolidated(output: OutputPlan) -> None:
    groups = _groups_above(output.blocks_path)
    levels = [output.array_path(level) for level in range(output.levels)]
    name = ".zmetadata" if output.zarr_format == 2 else "zarr.json"
    for group in [*groups, output.blocks_path]:
        folder = Folder(group)
        if not (is_url(group) or os.access(group, os.W_OK)):
            continue
        if _read_consolidated(folder, name) is None:
            continue
        with group_lock(group):
            if (found := _read_consolidated(folder, name)) is None:
                continue
            document, entries = found
            before = dict(entries)
            inside_output = f"{output.blocks_path}/".removeprefix(f"{group}/")
            updated = {k: v for k, v in before.items() if not f"{k}/".startswith(inside_output)}
            for node in [*groups, output.blocks_path, *levels]:
                if f"{node}/".startswith(f"{group}/"):
                    prefix = f"{node}/".removeprefix(f"{group}/")
                    updated |= _entries_of(Folder(node), prefix, output.zarr_format)
            if updated != before:
                entries.clear()
                # zarr loses members unless those of one group follow each other.
                entries.update(sorted(updated.items(), key=lambda entry: entry[0].split("/")))
                folder.write_json(name, document)


def _groups_above(path: str) -> list[str]:
    """Return the groups of the output's container and, on disk, any groups that contain it."""
    groups = list(container_groups(path))
    for parent in parents_of(groups[-1]) if groups and not is_url(path) else ():
        if not any(os.access(Path(parent, name), os.R_OK) for name in (".zgroup", "zarr.json")):
            break
        groups.append(parent)
    return groups


def _read_consolidated(folder: Folder, name: str) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return a `.zmetadata` or `zarr.json` and its consolidated entries, or None without any."""
    document = folder.read_json(name) or {}
    holder = document.get("consolidated_metadata", document) or {}
    entries = holder.get("metadata") if isinstance(holder, dict) else holder
    if entries is None:
        return None
    if not isinstance(entries, dict):
        raise DamagedMetadataError(f"{folder.location}/{name}", "its entries are not a mapping")
    return document, entries


def _entries_of(node: Folder, prefix: str, zarr_format: int) -> dict[str, Any]:
    """Return the consolidated metadata entries for one array or group."""
    if zarr_format == 2:
        files = {name: node.read_json(name) for name in (".zarray", ".zgroup", ".zattrs")}
        return {prefix + name: content for name, content in files.items() if content is not None}
    metadata = node.read_json("zarr.json")
    if metadata is None or not prefix:
        return {}
    if metadata["node_type"] == "group":  # its members are listed beside it
        empty = {"kind": "inline", "must_understand": False, "metadata": {}}
        metadata["consolidated_metadata"] = empty
    return {prefix.rstrip("/"): metadata}


@contextmanager
def group_lock(group: str) -> Iterator[None]:
    """Lock a group's metadata for a short edit. An object store has no lock."""
    if is_url(group):
        yield
        return
    import filelock  # slow to import, and most commands write nothing

    # This kind of lock leaves no file behind. zarr would warn about one.
    lock = filelock.SoftFileLock(Path(group, _LOCK_NAME))
    try:
        lock.acquire(timeout=_STALE_LOCK_SECONDS)
    except filelock.Timeout:  # its holder was killed
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.acquire(timeout=_STALE_LOCK_SECONDS)
    try:
        yield
    finally:
        lock.release()
