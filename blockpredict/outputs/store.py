"""The format in which workers write an output's blocks: zarr, or one that needs no export."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tensorstore as ts
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict import tables
from blockpredict.config import OutputConfig
from blockpredict.geometry.blocks import Triple
from blockpredict.outputs.existing import Existing
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder


class StoredLevel(ABC):
    """The files of one level of an output. No file belongs to two slabs."""

    def __init__(self, plan: Plan, output: OutputPlan, level: int) -> None:
        self.plan, self.output, self.level = plan, output, level
        self.path = output.array_path(level)

    @abstractmethod
    def open(self, time: int, keeps_zeros: bool) -> ts.TensorStore:
        """Open a time point as c, z, y, x from 0. With `keeps_zeros`, blank chunks get files."""

    @abstractmethod
    def pieces_of(self, slab: Roi) -> Triple:
        """Return the shape in which a slab is written: one file, or whole files."""

    def write(self, array: ts.TensorStore, piece: Roi, values: NDArray[Any]) -> "ts.Future[Any]":
        """Start to write a piece of what `open` has returned. It is durable once that ends."""
        region = array[:, *piece.to_slices()]
        return region.write(values, can_reference_source_data_indefinitely=True).commit

    @abstractmethod
    def file_names(self, roi: Roi, time: int) -> Iterator[str]:
        """Yield the files of a slab, by their paths below the level's."""

    @abstractmethod
    def holds_data(self) -> bool:
        """Whether it has any file of voxels."""

    @abstractmethod
    def blocks_lacking_files(self, blocks: NDArray[Any], parts: NDArray[Any]) -> NDArray[Any]:
        """Given the chunks that were not blank, return the blocks that lack a local file."""


class Store(ABC):
    """The folder of one output, with the record of its run. `tables.FORMATS` names the subclass.

    Only the holder of the job's locks changes it, but for the voxels.
    """

    level_type: type[StoredLevel]
    is_zarr = False  # True: it lies in zarr groups, whose format it shares
    has_doubling_shards = False  # True: its shards are those of `geometry.shards`
    needs_blank_files = False  # True: the blocks outside the mask are written too

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def folder(self) -> Folder:
        return Folder(self.path)

    def check(self, plan: Plan, output: OutputPlan) -> None:  # noqa: B027 (optional)
        """Raise `ConfigError` for an output that the format can't hold."""

    def notes(self, plan: Plan, output: OutputPlan) -> Iterator[str]:
        """Yield what `plan` should say about it."""
        return iter(())

    @staticmethod
    def corner(plan: Plan) -> Sequence[float]:
        """Return where other programs put its corner, in the plan's units."""
        return plan.offset

    @abstractmethod
    def inspect(self, run_folder: Path) -> Existing:
        """Classify what is at its path. Locks and the run folder don't count as content."""

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """Return the record of its run, or {}. See `outputs.provenance`."""

    @abstractmethod
    def write_record(self, output: OutputPlan, record: dict[str, Any]) -> None:
        """Replace the record. To any reader, the output looks whole only if that is `complete`."""

    def name_folders(self, folders: Mapping[str, str]) -> None:  # noqa: B027 (optional)
        """Say which folders other stages have filled in it, for the metadata to name."""

    def edited_file(self) -> str | None:
        """Return a file of metadata that somebody has altered. Once deleted, it is made again."""
        return None

    @abstractmethod
    def create(self, plan: Plan, output: OutputPlan) -> None:
        """Create what is missing of an output."""

    def has_level(self, plan: Plan, output: OutputPlan, level: int) -> bool:
        """If the output is this run's, whether a level is too."""
        return True

    def create_level(self, plan: Plan, output: OutputPlan, level: int) -> None:  # noqa: B027 (optional)
        """Make a level that it does not have."""

    @abstractmethod
    def clear(self) -> None:
        """Delete what a run has written, and keep anything else. A kill leaves it recognisable."""


def store_of(output: OutputConfig | OutputPlan) -> Store:
    """Return the store at an output's `blocks_path`."""
    row = tables.FORMATS["zarr" if output.is_exported else output.format]
    assert row.store
    store: Store = tables.load(row.store)(output.blocks_path)
    return store


def corner_of(plan: Plan, output: OutputPlan) -> Sequence[float]:
    """Return the `Store.corner` of an output's format."""
    name = tables.FORMATS[output.format].store
    kind: type[Store] = tables.load(name) if name else Store
    return kind.corner(plan)


def stored_level(plan: Plan, output: OutputPlan, level: int) -> StoredLevel:
    return store_of(output).level_type(plan, output, level)
