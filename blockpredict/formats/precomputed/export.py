"""Exporting an output as a neuroglancer precomputed volume: a stage for each scale, then `info`."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorstore as ts
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config.quantities import format_list
from blockpredict.errors import ConfigError, OutputError, StopRunError
from blockpredict.formats.precomputed.writing import (
    DTYPES,
    PrecomputedVolume,
    translation,
    voxel_offset,
)
from blockpredict.geometry.blocks import BlockGrid, Flags
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.outputs.arrays import Outputs, stopping_at_lasting_faults
from blockpredict.outputs.chunks import Chunks
from blockpredict.plans import Plan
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
from blockpredict.storage.listing import Listing


class PrecomputedExporter(Exporter):
    """Copies each level of an output block by block, masked blocks too, as zeros."""

    def check(self) -> None:
        plan, output, path = self.plan, self.output, self.output.path
        if output.dtype not in DTYPES:
            raise ConfigError(
                f"{path} would hold {output.dtype}, which the precomputed format lacks. "
                f"Set the output's dtype to one of {', '.join(DTYPES)}, or write zarr."
            )
        if plan.time_points:
            raise ConfigError(
                f"{path} would need a time axis, which the precomputed format lacks. "
                "Set input.time to one number, or write zarr."
            )
        if not plan.units and not _may_be_nanometres(plan.base):
            raise ConfigError(
                f"{path} needs a voxel size in nanometres, but the input's, "
                f"{format_list(plan.base.voxel_size[-plan.ndim :])}, has no unit. "
                "Set input.units, such as nm or um."
            )
        PrecomputedVolume(plan, output).info()  # refuses a unit that can't be converted to nm
        for level in range(output.levels):
            if any(abs(n - round(n)) > 1e-6 for n in voxel_offset(plan, level)):
                voxel_size = plan.levels[level].voxel_size[-plan.ndim :]
                advice = f", set `levels: {level}`" if level else ""
                raise ConfigError(
                    f"{path} can't start at {format_list(plan.offset[-plan.ndim :])}: a "
                    f"precomputed offset is in whole voxels, and those of level {level} are "
                    f"{format_list(voxel_size)}. Move it to a multiple of that with `roi` or "
                    f"input.offset{advice}, or write zarr."
                )

    def notes(self) -> Iterator[str]:
        sentences = list(super().notes())
        if not self.plan.units:
            sentences.append("The input has no unit, so the volume's is nm.")
        if any(moved := [float(voxels) for voxels in translation(self.plan)[::-1]]):
            sentences.append(
                "The format counts from a voxel's corner, and the input from its centre: to "
                f"overlay them in neuroglancer, translate its source by {format_list(moved)} "
                "voxels in x, y, z."
            )
        yield " ".join(sentences)

    def stages(self, levels: Sequence[OutputStage[Plan]]) -> list[Stage[Plan]]:
        plan, volume = self.plan, PrecomputedVolume(self.plan, self.output)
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
        info = _WriteInfo(
            plan=plan,
            name=f"{self.name}-info",
            title=self.title("Info"),
            blocks=BlockGrid(plan.shape, plan.shape),
            product=_Info(volume),
            needs=tuple(map(everything, scales)),
        )
        return [*scales, info]


def _may_be_nanometres(info: VolumeInfo) -> bool:
    """Whether a voxel size is 1, so unknown, or in daisy's attributes, which hold whole nm."""
    source = info.origins["voxel_size"]
    is_daisys = "`resolution`" in source or "`voxel_size`" in source
    is_whole = all(float(side).is_integer() for side in info.voxel_size)
    return set(info.voxel_size) == {1} or (is_daisys and is_whole)


class _Scale(Product):
    """The chunks of one scale. Each has a file, blank or not."""

    has_checksums = True

    def __init__(self, volume: PrecomputedVolume, level: int) -> None:
        self.volume, self.level = volume, level
        self.chunks = Chunks(volume.plan, volume.output, level)

    @property
    def path(self) -> str:
        return str(self.volume.path / f"s{self.level}")

    @cached_property
    def store(self) -> ts.TensorStore:
        return self.volume.open_scale(self.level)

    def missing(self, record: BlockRecord, thorough: bool) -> Flags | bool:
        if not self.volume.has_chunks(self.level):
            return True
        missing = np.zeros(record.count, bool)
        if thorough or record.count <= MOST_BLOCKS_AT_A_GLANCE:
            missing |= self._blocks_of(~self.volume.stored_chunks(self.level))
        # Without blocks to copy again, only its checksums say that a touched chunk is unchanged.
        if not self.volume.output.has_blocks:
            sealed = Listing.read(record.listing_file) or Listing()
            names = [name for _, name in Listing.of([self.path]).differences(sealed)]
            touched = self._blocks_of(self.volume.chunks_named(self.level, names)) & ~missing
            entries = record.read()
            for index in np.flatnonzero(touched).tolist():
                missing[index] = self.damage(index, entries) is not None
        return missing

    def seal(self, record: BlockRecord) -> None:
        Listing.of([self.path]).write(record.listing_file)

    def _blocks_of(self, chunks: Flags) -> Flags:
        grid, sides = self.volume.plan.grid(self.level), self.volume.output.chunks
        for axis, (block, side) in enumerate(zip(grid.block_shape, sides, strict=True)):
            firsts = np.arange(grid.counts[axis]) * block // side
            chunks = np.logical_or.reduceat(chunks, firsts, axis)
        return chunks.ravel()

    def read_back(self, index: int) -> Iterator[tuple[int, int]]:
        plan = self.volume.plan
        for roi in plan.slabs(plan.grid(self.level).roi(index)):
            values = self.store[(slice(None), *roi.to_slices())].read().result()
            yield from self.chunks.checksums(roi, values).items()


class _Info(Product):
    """The `info` file. It stands for the whole volume, which readers can't open without it."""

    def __init__(self, volume: PrecomputedVolume) -> None:
        self.volume = volume

    @property
    def path(self) -> str:
        return str(self.volume.info_file)

    def missing(self, record: BlockRecord, thorough: bool) -> bool:
        return not self.volume.has_our_info()

    def has_written(self, path: str) -> bool:
        return self.volume.is_ours(path)

    def obstacle(self) -> Obstacle | None:
        volume = self.volume
        is_file = os.path.lexists(volume.path) and not volume.path.is_dir()
        if is_file or not (volume.is_empty() or volume.is_of_a_run()):
            raise OutputError(
                f"{volume.path} exists, and blockpredict did not write it, so it is left alone, "
                "with --overwrite too. Move it away, or give another output path."
            )
        is_unfinished = volume.is_ours() and not os.path.lexists(volume.info_file)
        if volume.is_empty() or is_unfinished or volume.has_our_info():
            return None
        what = "was written by another run, or its `info` was edited"
        return Obstacle(str(volume.path), what, is_output=True)

    def prepare(self) -> None:
        self.volume.start()  # which also removes an obstacle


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
        return _InfoWriter(self.product.volume)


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
            _check_is_ours(volume)
            checksums |= scale.chunks.checksums(roi, values)
            with stopping_at_lasting_faults(str(volume.path)):
                self._write(roi, values)
            del values  # before the next slab needs the memory
        return checksums

    def write(self, index: int, result: dict[int, int]) -> Written:
        return Written(result)

    def _write(self, roi: Roi, values: NDArray[Any]) -> None:
        region = self._scale.store[(slice(None), *roi.to_slices())]
        region.write(values, can_reference_source_data_indefinitely=True).result()


class _InfoWriter(BlockProcessor):
    def __init__(self, volume: PrecomputedVolume) -> None:
        self._volume = volume

    def write(self, index: int, result: int) -> Written:
        _check_is_ours(self._volume)
        with stopping_at_lasting_faults(str(self._volume.path)):
            self._volume.write_info()
        return Written()


def _check_is_ours(volume: PrecomputedVolume) -> None:
    if not volume.is_ours():
        raise StopRunError(f"{volume.path} was deleted or replaced during the run.")
