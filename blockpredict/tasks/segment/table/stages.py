"""The stages of a table: measure each block of the final labels, then pool and write the rows."""

import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from blockpredict.geometry.blocks import BlockGrid, Flags
from blockpredict.outputs.arrays import Outputs
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import state_folder
from blockpredict.stages.file_export import FileExport, OneFile
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import (
    BlockProcessor,
    Stage,
    StageContext,
    Written,
    everything,
    overlapping,
)
from blockpredict.storage.table_files import write_table
from blockpredict.tasks.segment.block_files import BlockFiles, StoredTables, write_tables
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.ranges import Ranges, Rows, Scratch, first_of_each
from blockpredict.tasks.segment.table import parts
from blockpredict.tasks.segment.table.columns import table_rows
from blockpredict.tasks.segment.table.setting import TableConfig
from blockpredict.volumes.measured import MeasuredVolume

_WORKING_BYTES_PER_VOXEL = 32
_MOST_MEMORY = 2**28  # larger batches of rows are no faster, and a worker may write several tables
_VOXELS_PER_TIMEOUT = 2e9  # whose objects are surely written within the shortest default timeout


def table_stages(setting: TableConfig, labels: Stage[Plan]) -> list[Stage[Plan]]:
    """Return the stages. Their names tell apart the tables that have other columns."""
    plan, blocks = labels.plan, labels.blocks
    assert isinstance(labels, OutputStage) and isinstance(plan, SegmentPlan)
    if setting.intensity:  # floats must be added in an order that no key of the config changes
        blocks = replace(blocks, block_shape=plan.default_block_shape or plan.block_shape)
    hashed = repr((setting.names, blocks.block_shape)).encode(errors="surrogateescape")
    suffix = f"-{xxhash.xxh32_hexdigest(hashed)}" if setting.names else ""
    measure = Measure(
        plan=plan,
        name=f"measure{suffix}",
        title="Measures",
        blocks=blocks,
        product=_PartFiles(plan, f"measure{suffix}", blocks),
        needs=(overlapping(labels, blocks),),
        labels=labels,
        setting=setting,
    )
    table = TableExport(
        plan=plan,
        name=f"table{suffix}",
        title="Table",
        blocks=BlockGrid(plan.shape, plan.shape),
        product=OneFile(setting.path, plan, "table"),
        needs=(everything(measure),),
        measure=measure,
    )
    # A table that was written before there was a stage `measure` stays until it is out of date.
    own, written = (BlockRecord(state_folder(plan), stage.name, 1) for stage in (measure, table))
    if not (suffix or own.marks_file.exists()) and written.done().all():
        return [replace(table, needs=(everything(labels),))]
    return [measure, table]


class _PartFiles(BlockFiles):
    """The parts and runs of each block."""

    def __init__(self, plan: Plan, name: str, blocks: BlockGrid) -> None:
        self._own = state_folder(plan) / "parts" / name
        super().__init__([self._own / str(time) for time in range(blocks.times)], blocks.per_time)

    def prepare(self) -> None:
        for of_other_table in set(self._own.parent.glob("*")) - {self._own}:
            shutil.rmtree(of_other_table, ignore_errors=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Measure(Stage[Plan]):
    """Measures what each block holds of each object."""

    reads_measured = True

    product: BlockFiles
    labels: OutputStage[Plan]
    setting: TableConfig

    def masked(self, outside: Flags) -> Flags:
        inside = self.labels.blocks.cells(~self.labels.masked(outside))
        return ~self.needs[0].affects(inside).ravel()

    @property
    def block_bytes(self) -> int:
        return math.prod(self.blocks.roi(0).shape) * _WORKING_BYTES_PER_VOXEL

    def volumes(self, context: StageContext) -> tuple[list[MeasuredVolume], list[MeasuredVolume]]:
        """Return the images and the atlases."""
        volumes = list(map(context.sources.measured, self.plan.config.measured))
        return volumes[: len(self.setting.intensity)], volumes[len(self.setting.intensity) :]

    def open(self, context: StageContext) -> BlockProcessor:
        return _Measurer(self, context)


class _Measurer(BlockProcessor):
    def __init__(self, stage: Measure, context: StageContext) -> None:
        self._stage, self._time, self._reader = stage, context.time, stage.labels.reader
        self._outputs, (self._images, self._atlases) = Outputs(stage.plan), stage.volumes(context)

    def read(self, index: int) -> tuple[Rows, parts.Runs]:
        plan, roi, time = self._stage.plan, self._stage.blocks.roi(index), self._time
        labels = self._reader.pieces(plan.outputs[0], roi, time)
        images = [each.sample(roi + plan.corner, time) for each in self._images]
        atlases = [each.labels(roi + plan.corner, time) for each in self._atlases]
        with np.errstate(invalid="ignore", over="ignore"):  # an image may hold infinity
            return parts.measure(labels, roi, plan.voxel_size, images, atlases)

    def write(self, index: int, result: tuple[Rows, parts.Runs]) -> Written:
        rows, (starts, lengths) = result
        rows["block"] = index
        self._outputs.check_run_id()
        steps = np.diff(starts, prepend=np.int32(0))  # they compress well
        tables = {"parts": rows, "steps": steps, "lengths": lengths}
        write_tables(self._stage.product.file(index), tables)
        return Written()


@dataclass(frozen=True, eq=False, kw_only=True)
class TableExport(FileExport[Plan]):
    """Pools the parts by ranges of ids and writes their rows, one time point after another."""

    measure: Measure
    context: StageContext | None = None  # once it is open

    def timeout_seconds(self) -> float:
        plan = self.plan
        longer = 1 if plan.config.blocks.timeout else math.prod(plan.shape) / _VOXELS_PER_TIMEOUT
        return super().timeout_seconds() * max(1, longer) * plan.time_count

    def open(self, context: StageContext) -> BlockProcessor:
        self.measure.volumes(context)  # opens them on this one thread
        return FileExport.open(replace(self, context=context), context)

    def write_file(self, draft: Path, check: Callable[[], None]) -> None:
        assert self.context
        plan, setting, grid = self.plan, self.measure.setting, self.measure.blocks
        images, atlases = self.measure.volumes(self.context)
        dtype = parts.part_dtype(
            [each.volume.info.channels for each in images], [each.volume.dtype for each in atlases]
        )
        scratch = Scratch.of(plan, check)
        scratch = replace(scratch, memory=min(scratch.memory, _MOST_MEMORY))
        blocks = np.flatnonzero(~self.measure.masked(self.context.outside())).reshape(
            grid.times, -1
        )
        rows = (
            table_rows(objects, plan, setting, time)
            for time in range(grid.times)
            for objects in self._objects(blocks[time].tolist(), dtype, scratch)
        )
        write_table(
            draft, setting.path, table_rows(np.zeros(0, dtype), plan, setting, 0).dtype, rows
        )

    def _objects(
        self, blocks: list[int], dtype: np.dtype[np.void], scratch: Scratch
    ) -> Iterator[Rows]:
        """Yield batches of objects in the order of their ids."""
        files, size = self.measure.product, self.plan.voxel_size
        found, to_search, done = (Ranges(dtype, key, scratch) for key in ("id", "block", "id"))
        for index in blocks:
            scratch.check()
            found.add(StoredTables(files.file(index))["parts"])
        for batch in found:
            is_last = np.append(batch["id"][1:] != batch["id"][:-1], True)
            is_whole = is_last & np.roll(is_last, 1)
            done.add(batch.compress(is_whole))
            if len(pieces := batch.compress(~is_whole)):
                to_search.add(parts.searches(pieces, size))
        for batch in to_search:
            for rows in np.split(batch, first_of_each(batch["block"])[1:]):
                scratch.check()
                tables = StoredTables(files.file(index := int(rows["block"][0])))
                runs = parts.Runs(tables["steps"].cumsum(dtype=np.int32), tables["lengths"]).of(
                    rows
                )
                parts.find_points(
                    rows, runs.corners(self.measure.blocks.roi(index)), runs.lengths, size
                )
            done.add(batch)
        return map(parts.with_best_point, done)
