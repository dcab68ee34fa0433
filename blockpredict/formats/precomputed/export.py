"""Finishing a precomputed volume that was begun as an export: each scale, and then `info`.

New volumes have no blocks in zarr. See `store`.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

from blockpredict.errors import OutputError, StopRunError
from blockpredict.formats.precomputed import info
from blockpredict.formats.precomputed.run_file import includes
from blockpredict.formats.precomputed.scale import Scale
from blockpredict.geometry.blocks import BlockGrid, Flags
from blockpredict.outputs.arrays import Outputs, stopping_at_lasting_faults
from blockpredict.outputs.chunks import Chunks
from blockpredict.outputs.existing import LEVEL_NAME, names_in
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.stages.exporter import Exporter
from blockpredict.stages.output_stage import MOST_BLOCKS_AT_A_GLANCE, OutputStage
from blockpredict.stages.product import Obstacle, Product
from blockpredict.stages.stage import (
    BlockProcessor,
    Stage,
    StageContext,
    Written,
    everything,
    same_blocks,
)
from blockpredict.storage.folder import Folder
from blockpredict.storage.listing import Listing

_RECORD = ".blockpredict.json"
_EARLIER_INFO = f"{_RECORD}.info"  # with the keys of other tools, while there is no `info`


class PrecomputedExporter(Exporter):
    """Copies each level of an output block by block, masked blocks too, as zeros."""

    def check(self) -> None:
        info.check(self.plan, self.output)

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        yield "An earlier release began it so. A new path is written directly, and can be sharded."
        yield from info.notes(self.plan, self.output)

    def name_folders(self, folders: Mapping[str, str]) -> None:
        folder = Folder(self.output.path)
        if (found := folder.read_json("info")) and not includes(found, dict(folders)):
            folder.write_json("info", found | dict(folders))

    def stages(self, levels: Sequence[OutputStage[Plan]]) -> list[Stage[Plan]]:
        plan, volume = self.plan, _Info(self.plan, self.output)
        scales = [
            _CopyScale(
                plan=plan,
                name=f"{self.name}-s{source.level}",
                title=f"{self.title('Export')} s{source.level}",
                blocks=source.blocks,
                product=_Scale(volume, source.level),
                needs=(same_blocks(source),),
                source=source,
            )
            for source in levels
        ]
        last = _WriteInfo(
            plan=plan,
            name=f"{self.name}-info",
            title=self.title("Info"),
            blocks=BlockGrid(plan.shape, plan.shape),
            product=volume,
            needs=tuple(map(everything, scales)),
        )
        return [*scales, last]


class _Info(Product):
    """The `info` file. It stands for the whole volume, which readers can't open without it."""

    def __init__(self, plan: Plan, output: OutputPlan) -> None:
        self.plan, self.output, self._file = plan, output, Path(output.path, "info")
        self._record = {"run_id": plan.run_id, "output": plan.outputs.index(output)}

    @property
    def path(self) -> str:
        return str(self._file)

    def _read(self, name: str, path: str | None = None) -> dict[str, Any] | None:
        try:
            return Folder(path or self.output.path).read_json(name)
        except ValueError:  # damaged, or not a folder
            return None

    def has_written(self, path: str) -> bool:
        return self._read(_RECORD, path) == self._record

    def check_is_ours(self) -> None:
        if not self.has_written(self.output.path):
            raise StopRunError(f"{self.output.path} was deleted or replaced during the run.")

    def _is_there(self) -> bool:
        own = info.info_of(self.plan, self.output)
        return self.has_written(self.output.path) and includes(self._read("info"), own)

    def missing(self, record: BlockRecord, thorough: bool) -> bool:
        return not self._is_there()

    def obstacle(self) -> Obstacle | None:
        path = self.output.path
        is_empty = all(name.startswith(_RECORD) for name in names_in(path))
        if Path(path).is_file() or not (is_empty or self._read(_RECORD)):
            raise OutputError(
                f"{path} exists, and blockpredict did not write it, so it is left alone, "
                "with --overwrite too. Move it away, or give another output path."
            )
        is_unfinished = self.has_written(path) and not os.path.lexists(self._file)
        if is_empty or is_unfinished or self._is_there():
            return None
        return Obstacle(path, "was written by another run, or its `info` was edited", True)

    def prepare(self) -> None:
        """Delete `info`, and the scales of another run."""
        folder = Folder(self.output.path)
        if self._is_there():
            self._file.replace(self._file.with_name(_EARLIER_INFO))
        folder.delete("info")
        if not self.has_written(folder.location):
            for name in [_EARLIER_INFO, *filter(LEVEL_NAME.fullmatch, names_in(folder.location))]:
                folder.delete(name)
            folder.write_json(_RECORD, self._record)

    def write(self) -> None:
        """Write it, with the keys that others had added. Their scales would be stale."""
        own = self._read(_EARLIER_INFO) or info.info_of(self.plan, self.output)
        del own["scales"][self.output.levels :]
        Folder(self.output.path).write_json("info", own)


class _Scale(Product):
    """The chunks of one scale. Each has a file, blank or not."""

    has_checksums = True

    def __init__(self, volume: _Info, level: int) -> None:
        self.volume, self.files = volume, Scale(volume.plan, volume.output, level)
        self.chunks = Chunks(volume.plan, volume.output, level)

    @property
    def path(self) -> str:
        return self.files.path

    @cached_property
    def store(self) -> ts.TensorStore:
        return self.files.open()

    def missing(self, record: BlockRecord, thorough: bool) -> Flags | bool:
        files, output = self.files, self.volume.output
        if not (self.volume.has_written(output.path) and files.holds_data()):
            return True
        missing = np.zeros(record.count, bool)
        if thorough or record.count <= MOST_BLOCKS_AT_A_GLANCE:
            missing |= files.blocks_of(~files.files_named(names_in(self.path)))
        # Without blocks to copy again, only its checksums say that a touched chunk is unchanged.
        if not output.has_blocks:
            sealed = Listing.read(record.listing_file) or Listing()
            names = [name for _, name in Listing.of([self.path]).differences(sealed)]
            entries = record.read()
            for index in np.flatnonzero(files.blocks_of(files.files_named(names)) & ~missing):
                missing[index] = self.damage(int(index), entries) is not None
        return missing

    def seal(self, record: BlockRecord) -> None:
        Listing.of([self.path]).write(record.listing_file)

    def read_back(self, index: int) -> Iterator[tuple[int, int]]:
        plan = self.volume.plan
        for roi in plan.slabs(plan.grid(self.files.level).roi(index)):
            values = self.store[:, *roi.to_slices()].read().result()
            yield from self.chunks.checksums(roi, values).items()


@dataclass(frozen=True, eq=False, kw_only=True)
class _CopyScale(Stage[Plan]):
    product: _Scale
    source: OutputStage[Plan]

    def open(self, context: StageContext) -> BlockProcessor:
        return _Copier(self)


@dataclass(frozen=True, eq=False, kw_only=True)
class _WriteInfo(Stage[Plan]):
    product: _Info

    def describe_block(self, index: int) -> str:
        return self.product.path

    def open(self, context: StageContext) -> BlockProcessor:
        return _InfoWriter(self.product)


class _Copier(BlockProcessor):
    """Copies a block one slab at a time."""

    def __init__(self, stage: _CopyScale) -> None:
        self._scale, self._source, self._outputs = stage.product, stage.source, Outputs(stage.plan)
        self._reader = stage.source.reader

    def compute(self, block: int, before_pass: Callable[[int], None]) -> dict[int, int]:
        scale, volume = self._scale, self._scale.volume
        slabs, checksums = self._source.slabs(block), dict[int, int]()
        for number, roi in enumerate(slabs):
            before_pass(len(slabs) - 1 - number)
            values = self._reader.read(volume.output, roi)
            self._outputs.check_run_id()
            volume.check_is_ours()
            checksums |= scale.chunks.checksums(roi, values)
            with stopping_at_lasting_faults(volume.output.path):
                scale.files.write(scale.store, roi, values).result()
            del values  # before the next slab needs the memory
        return checksums

    def write(self, index: int, result: dict[int, int]) -> Written:
        return Written(result)


class _InfoWriter(BlockProcessor):
    def __init__(self, volume: _Info) -> None:
        self._volume = volume

    def write(self, index: int, result: int) -> Written:
        self._volume.check_is_ours()
        with stopping_at_lasting_faults(self._volume.output.path):
            self._volume.write()
        return Written()
