"""Outputs, and the blocks of exports, as zarr arrays and OME-Zarr images."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Triple, ceil_div, triple
from blockpredict.outputs.containers import create_groups, update_consolidated
from blockpredict.outputs.existing import (
    CHUNK_NAME,
    LEVEL_NAME,
    METADATA_FILES,
    Existing,
    file_shape,
    holds_data,
    inspect_output,
    names_in,
    read_metadata,
)
from blockpredict.outputs.label_images import set_listed, with_label_attributes
from blockpredict.outputs.metadata import array_metadata, group_metadata, ome_attributes, placement
from blockpredict.outputs.provenance import ATTRIBUTE, level_record, provenance
from blockpredict.outputs.store import Store, StoredLevel
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder
from blockpredict.storage.zarr import chunk_keys

_BATCH = 2**16  # of chunks, to bound the memory


class ZarrLevel(StoredLevel):
    """One array."""

    def open(self, time: int, keeps_zeros: bool) -> ts.TensorStore:
        store = Folder(self.path).open_array(
            self.output.zarr_format, store_data_equal_to_fill_value=keeps_zeros
        )
        store = store[time] if self.plan.time_points else store
        store = store[np.newaxis] if self.output.is_labels else store
        return store[:, np.newaxis] if self.plan.ndim == 2 else store

    def pieces_of(self, slab: Roi) -> Triple:
        return triple(slab.shape) if self.output.shard else self.output.chunks

    def file_names(self, roi: Roi, time: int) -> Iterator[str]:
        if (metadata := Folder(self.path).zarr_metadata()) is None:
            return
        channels, ndim = self.output.stored_channels, self.plan.ndim
        times = [time] if self.plan.time_points else []
        begin = [*times, *[0] * len(channels), *roi.begin[-ndim:]]
        end = [*(each + 1 for each in times), *channels, *roi.end[-ndim:]]
        ranges = zip(begin, end, file_shape(metadata), strict=True)
        cells = itertools.product(*(range(b // n, ceil_div(e, n)) for b, e, n in ranges))
        yield from map(chunk_keys(metadata), cells)

    def holds_data(self) -> bool:
        return holds_data(self.path)

    def blocks_lacking_files(self, blocks: NDArray[Any], parts: NDArray[Any]) -> NDArray[Any]:
        if not len(blocks):
            return np.empty(0, int)
        grid, ndim, chunks = self.plan.blocks(self.level), self.plan.ndim, self.output.chunks
        shape = file_shape(read_metadata(self.path) or {})
        sides = [1, *shape[-ndim:]][-3:]
        files = (grid.times, *map(ceil_div, grid.shape, sides))

        def file_of(blocks: NDArray[Any], numbers: NDArray[Any]) -> Any:
            time, *cell = np.unravel_index(blocks, (grid.times, *grid.counts))
            within = np.unravel_index(numbers, tuple(map(ceil_div, grid.block_shape, chunks)))
            rows = zip(cell, grid.block_shape, within, chunks, sides, strict=True)
            cells = [(a * block + b * chunk) // side for a, block, b, chunk, side in rows]
            return np.ravel_multi_index((time, *cells), files)

        present = [np.zeros(0, np.int64)]
        for keys in _stored_keys(self.path, len(shape)):
            times = keys[:, 0] if self.plan.time_points else 0
            stored = (times, keys[:, -3] if ndim == 3 else 0, keys[:, -2], keys[:, -1])
            present.append(np.ravel_multi_index(stored, files, "clip"))
        batches = (np.array_split(each, ceil_div(len(each), _BATCH)) for each in (blocks, parts))
        wanted = np.concatenate(list(map(file_of, *batches)))
        lacking: NDArray[Any] = blocks[~np.isin(wanted, np.concatenate(present))]
        return lacking


class ZarrStore(Store):
    """An array, or an image of arrays. The record is its attribute `blockpredict`."""

    level_type, is_zarr = ZarrLevel, True

    def inspect(self, run_folder: Path) -> Existing:
        return inspect_output(self.path, run_folder)

    def record(self) -> dict[str, Any]:
        return Existing("array", read_metadata(self.path)).record

    def write_record(self, output: OutputPlan, record: dict[str, Any]) -> None:
        if record != self.record():
            self.folder.update_attributes({ATTRIBUTE: record})
        set_listed(self.path, bool(record.get("complete")))
        update_consolidated(output)

    def create(self, plan: Plan, output: OutputPlan) -> None:
        """An array that exists is adopted."""
        create_groups(output)
        if output.layout == "ome":
            attributes = with_label_attributes(output, ome_attributes(plan, output))
            attributes |= {ATTRIBUTE: provenance(plan, output)}
            self.folder.write_zarr_metadata(group_metadata(output.zarr_format, attributes))
        for level in range(output.levels):
            _create_array(plan, output, level)
        update_consolidated(output)

    def has_level(self, plan: Plan, output: OutputPlan, level: int) -> bool:
        array = ZarrStore(output.array_path(level))
        return output.layout != "ome" or array.record() == level_record(plan, output, level)

    def create_level(self, plan: Plan, output: OutputPlan, level: int) -> None:
        ZarrStore(output.array_path(level)).clear()  # at most an empty array, which may not suit
        _create_array(plan, output, level)

    def clear(self) -> None:
        if (metadata := self.folder.zarr_metadata()) is None:
            return
        set_listed(self.path, False)
        # The old run's id must not outlive any of its data.
        self.folder.update_attributes({ATTRIBUTE: {"run_id": None, "complete": False}})
        data = CHUNK_NAME if metadata["node_type"] == "array" else LEVEL_NAME
        for name in [*filter(data.fullmatch, names_in(self.path)), *METADATA_FILES]:
            self.folder.delete(name)


def _create_array(plan: Plan, output: OutputPlan, level: int) -> None:
    """Create one array of an output, or adopt the one that is there."""
    folder = Folder(output.array_path(level))
    metadata = folder.zarr_metadata() or array_metadata(plan, output, level)
    record = (
        level_record(plan, output, level) if output.layout == "ome" else provenance(plan, output)
    )
    metadata["attributes"] |= placement(plan, output, level) | {ATTRIBUTE: record}
    folder.write_zarr_metadata(metadata)


def _stored_keys(array: str, rank: int) -> Iterator[NDArray[np.int64]]:
    """Yield the keys of the files in each folder of an array, as rows of numbers."""

    def fail(error: OSError) -> None:
        raise error  # a folder that can't be read has not lost its files

    for folder, folders, names in os.walk(array, onerror=fail, followlinks=True):
        above = [int(number) for number in re.findall(r"\d+", folder[len(array) :])]
        left = rank - len(above)
        folders[:] = [name for name in folders if (name.isdecimal() and left > 1) or name == "c"]
        # All names at once, since there may be millions.
        pattern = rf"/(?:c\.)?([0-9]+(?:\.[0-9]+){{{left - 1}}})(?=/)"
        if found := re.findall(pattern, f"/{'/'.join(names)}/"):
            keys = np.empty((len(found), rank), np.int64)
            keys[:, :-left] = above
            keys[:, -left:] = np.fromstring(".".join(found), np.int64, sep=".").reshape(-1, left)
            yield keys
