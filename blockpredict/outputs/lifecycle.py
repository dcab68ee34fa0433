"""Creating, clearing and completing outputs. The caller holds the locks."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import tensorstore as ts

from blockpredict.config import is_url
from blockpredict.geometry.volume_info import Box
from blockpredict.outputs.containers import create_groups, update_consolidated
from blockpredict.outputs.existing import (
    CHUNK_NAME,
    LEVEL_NAME,
    METADATA_FILES,
    Existing,
    names_in,
    read_metadata,
)
from blockpredict.outputs.label_images import set_listed, with_label_attributes
from blockpredict.outputs.metadata import array_metadata, group_metadata, ome_attributes, placement
from blockpredict.outputs.provenance import ATTRIBUTE, level_record, now, provenance
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder


def create_output(plan: Plan, output: OutputPlan) -> None:
    """Create an output's missing groups and arrays. An array that exists is adopted."""
    create_groups(output)
    if output.layout == "ome":
        attributes = with_label_attributes(output, ome_attributes(plan, output))
        attributes |= {ATTRIBUTE: provenance(plan, output)}
        Folder(output.blocks_path).write_zarr_metadata(
            group_metadata(output.zarr_format, attributes)
        )
    for level in range(output.levels):
        create_level(plan, output, level)
    update_consolidated(output)


def create_level(plan: Plan, output: OutputPlan, level: int) -> None:
    """Create one array of an output, or adopt the one that is there."""
    folder = Folder(output.array_path(level))
    metadata = folder.zarr_metadata() or array_metadata(plan, output, level)
    record = (
        level_record(plan, output, level) if output.layout == "ome" else provenance(plan, output)
    )
    metadata["attributes"] |= placement(plan, output, level) | {ATTRIBUTE: record}
    folder.write_zarr_metadata(metadata)


def is_created(plan: Plan, output: OutputPlan, level: int) -> bool:
    """Whether this run has made the array that is at the place of one level of an output."""
    if not _is_ours(plan, output):
        return False
    return output.layout != "ome" or (
        Existing("array", read_metadata(output.array_path(level))).record
        == level_record(plan, output, level)
    )


def create_again(plan: Plan, output: OutputPlan, level: int) -> None:
    """Make a lost array. At most an empty one is in its place, whose chunks may not suit."""
    if _is_ours(plan, output):
        clear_output(output.array_path(level))
        create_level(plan, output, level)
    else:
        clear_output(output.blocks_path)
        create_output(plan, output)


def _is_ours(plan: Plan, output: OutputPlan) -> bool:
    found = Existing("array", read_metadata(output.blocks_path))
    return found.is_output(plan, plan.outputs.index(output))


def clear_output(path: str) -> None:
    """Delete an output's chunks, levels and metadata, and keep anything else in the folder.

    Metadata goes last, so that an interrupted deletion still leaves a recognisable output.
    """
    folder = Folder(path)
    metadata = folder.zarr_metadata()
    if metadata is None:
        return
    set_listed(path, False)
    # The old run's id must not outlive any of its data.
    folder.update_attributes({ATTRIBUTE: {"run_id": None, "complete": False}})
    data = CHUNK_NAME if metadata["node_type"] == "array" else LEVEL_NAME
    for name in [*filter(data.fullmatch, names_in(path)), *METADATA_FILES]:
        entry = Path(path, name)
        if is_url(path):
            folder.store.delete_range(ts.KvStore.KeyRange(f"{name}/", f"{name}0")).result()
            folder.store.write(name, None).result()
        elif entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


def announce_redo(output: OutputPlan, boxes: Sequence[Box]) -> None:
    """Mark an output as incomplete, and record for its readers where it will change."""
    folder = Folder(output.blocks_path)
    record = (folder.zarr_metadata() or {}).get("attributes", {}).get(ATTRIBUTE, {})
    redone = [*record.get("redone", ()), *(box.model_dump(mode="json") for box in boxes)]
    state = {"complete": False, "redone": redone}
    folder.update_attributes({ATTRIBUTE: record | state})
    set_listed(output.blocks_path, False)
    update_consolidated(output)


def record_inputs(plan: Plan, output: OutputPlan) -> None:
    """Bring the inputs' settings and normalisation in an output's attributes up to date."""
    folder = Folder(output.blocks_path)
    record = (folder.zarr_metadata() or {}).get("attributes", {}).get(ATTRIBUTE, {})
    fresh = provenance(plan, output)
    folder.update_attributes(
        {ATTRIBUTE: record | {key: fresh[key] for key in ("inputs", "config")}}
    )


def set_complete(output: OutputPlan, complete: bool) -> None:
    """Record in an output's attributes whether all its blocks are stored."""
    folder = Folder(output.blocks_path)
    record = (folder.zarr_metadata() or {}).get("attributes", {}).get(ATTRIBUTE, {})
    if record.get("complete") != complete:
        state = {"complete": True, "finished": now()} if complete else {"complete": False}
        folder.update_attributes({ATTRIBUTE: record | state})
    set_listed(output.blocks_path, complete)
    update_consolidated(output)
