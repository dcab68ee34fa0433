"""How an output gets from its blocks in zarr into the format that the user asked for."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict import tables
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.outputs.store import store_of
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.file_export import FileExport, OneFile
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import Stage, everything

# Given a region, a time point and a level, it returns the voxels as c, z, y, x.
Read = Callable[[Roi, int, int], NDArray[Any]]
_SLOWEST_BYTES_PER_SECOND = 2e6


class Exporter(ABC):
    """Writes one output of a plan in one format. `tables.FORMATS` names the subclass for each."""

    label_dtype = "uint64"  # of objects, where the config gives none

    def __init__(self, plan: Plan, output: OutputPlan) -> None:
        self.plan, self.output, self.number = plan, output, plan.outputs.index(output)

    @abstractmethod
    def check(self) -> None:
        """Raise `ConfigError` for an output that the format can't hold."""

    @abstractmethod
    def stages(self, levels: Sequence[OutputStage[Plan]]) -> list[Stage[Plan]]:
        """Return the stages that write it, given those that fill each level of its blocks."""

    def notes(self) -> Iterator[str]:
        """Yield what `plan` should say about it."""
        yield (
            f"{self.output.path} is written as {self.format_title} once all blocks are in "
            f"{self.output.blocks_path}."
        )

    def name_folders(self, folders: Mapping[str, str]) -> None:  # noqa: B027 (optional)
        """As `Store.name_folders`."""

    @property
    def format_title(self) -> str:
        return tables.FORMATS[self.output.format].title

    @property
    def name(self) -> str:
        """What the names of its stages begin with."""
        return f"{self.output.format}{self.number}"

    def title(self, name: str) -> str:
        """Return a stage's title, with the output's number if the job has several."""
        return name if len(self.plan.outputs) == 1 else f"{name} {self.number}"


class FileExporter(Exporter):
    """Writes an output as one file."""

    most_bytes_held = math.inf  # of the voxels, while it writes
    has_levels = False

    def check(self) -> None:
        if self.output.layout == "ome" and not self.has_levels:
            raise ConfigError(
                f"{self.output.path} is {self.format_title}, which has no levels. Remove `levels` "
                "and `layout`, or write OME-Zarr or OME-TIFF."
            )

    @abstractmethod
    def write_file(self, draft: Path, read: Read) -> None:
        """Write the content to `draft`, which has another name than the output."""

    def stages(self, levels: Sequence[OutputStage[Plan]]) -> list[Stage[Plan]]:
        stage = _ExportFile(
            plan=self.plan,
            name=self.name,
            title=self.title(tables.FORMATS[self.output.format].title),
            blocks=BlockGrid(self.plan.shape, self.plan.shape),
            product=OneFile(self.output.path, self.plan, self.name),
            needs=tuple(map(everything, levels)),
            exporter=self,
            levels=levels,
        )
        return [stage]


@dataclass(frozen=True, eq=False, kw_only=True)
class _ExportFile(FileExport[Plan]):
    exporter: FileExporter
    levels: Sequence[OutputStage[Plan]]

    @property
    def _voxel_bytes(self) -> int:
        return math.prod(self.plan.shape) * self.plan.time_count * self.exporter.output.voxel_bytes

    @property
    def block_bytes(self) -> int:
        return int(min(self.exporter.most_bytes_held, self._voxel_bytes))

    def timeout_seconds(self) -> float:
        return super().timeout_seconds() + self._voxel_bytes // _SLOWEST_BYTES_PER_SECOND

    def write_file(self, draft: Path, check: Callable[[], None]) -> None:
        def read(roi: Roi, time: int, level: int) -> NDArray[Any]:
            check()
            return self.levels[level].reader.read(self.exporter.output, roi, time)

        self.exporter.write_file(draft, read)


def exporter_type(format: str) -> type[Exporter] | None:
    """Return None for zarr, whose blocks are the output."""
    name = tables.FORMATS[format].exporter
    return tables.load(name) if name else None


def exporters_of(plan: Plan) -> list[Exporter]:
    exports = (output for output in plan.outputs if output.is_exported)
    return [kind(plan, output) for output in exports if (kind := exporter_type(output.format))]


def check_formats(plan: Plan) -> None:
    """Raise `ConfigError` for an output that its format can't hold."""
    for output in plan.outputs:
        store_of(output).check(plan, output)
    for exporter in exporters_of(plan):
        exporter.check()


def format_notes(plan: Plan) -> Iterator[str]:
    for output in plan.outputs:
        yield from store_of(output).notes(plan, output)
    for exporter in exporters_of(plan):
        yield from exporter.notes()
