"""The stages that copy an output's stored blocks to a neuroglancer precomputed volume."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config.export_paths import precomputed_path
from blockpredict.errors import StopRunError
from blockpredict.formats.precomputed.writing import PrecomputedVolume
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.outputs.arrays import OutputArray, Outputs, checksum, stopping_at_lasting_faults
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.checksums import Checksums
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext, StoredReader


@dataclass(frozen=True, eq=False, kw_only=True)
class PrecomputedScale(Stage):
    """Copies one level of an output, block by block."""

    output: OutputPlan
    level: int
    volume: PrecomputedVolume

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        stages: list[Stage] = []
        for index, output in enumerate(plan.outputs):
            if (path := precomputed_path(output.path)) is None:
                continue
            # A stage needs only one other, so they form a chain that ends with `info`.
            last: Stage = [stage for stage in earlier if isinstance(stage, OutputStage)][-1]
            volume = PrecomputedVolume(plan, output, path)
            label = "Export" if len(plan.outputs) == 1 else f"Export {index}"
            for level in range(output.levels):
                last = cls(
                    plan=plan,
                    number=len(earlier) + len(stages),
                    name=f"precomputed{index}-s{level}",
                    title=f"{label} s{level}",
                    grid=plan.grid(level),
                    needs=last,
                    output=output,
                    level=level,
                    volume=volume,
                )
                stages.append(last)
            info = PrecomputedInfo(
                plan=plan,
                number=len(earlier) + len(stages),
                name=f"precomputed{index}-info",
                title="Info" if len(plan.outputs) == 1 else f"Info {index}",
                grid=BlockGrid(plan.shape, plan.shape),
                needs=last,
                output=output,
                volume=volume,
            )
            stages.append(info)
        return stages

    def is_intact(self, folder: RunFolder) -> bool:
        return self.volume.has_chunks(self.level)

    def stored_reader(self, folder: RunFolder) -> StoredReader:
        scale = self.volume.open_scale(self.level)

        def read(index: int) -> Iterator[tuple[Roi, list[NDArray[Any]]]]:
            for roi in self.plan.slabs(self.grid.roi(index)):
                yield roi, [scale[(slice(None), *roi.to_slices())].read().result()]

        return read

    def open(self, context: StageContext) -> BlockProcessor:
        return _Copier(self, context.folder)


@dataclass(frozen=True, eq=False, kw_only=True)
class PrecomputedInfo(Stage):
    """Writes a volume's `info`, after all its scales."""

    output: OutputPlan
    volume: PrecomputedVolume

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        return []  # `PrecomputedScale` plans it with the scales

    def is_intact(self, folder: RunFolder) -> bool:
        return self.volume.has_our_info()

    def prepare(self, folder: RunFolder) -> None:
        self.volume.start()

    def describe_block(self, index: int) -> str:
        return str(self.volume.info_file)

    def open(self, context: StageContext) -> BlockProcessor:
        return _InfoWriter(self.volume)


class _Copier(BlockProcessor):
    """Copies a block one slab at a time, each after its checksum."""

    def __init__(self, stage: PrecomputedScale, folder: RunFolder) -> None:
        plan = stage.plan
        self._stage, self._outputs, self._checksums = stage, Outputs(plan), Checksums(folder, plan)
        self._source = OutputArray(plan, stage.output, stage.level)
        self._scale = stage.volume.open_scale(stage.level)

    def read(self, index: int) -> int:
        return index

    def compute(self, block: int, before_pass: Callable[[int], None]) -> None:
        stage = self._stage
        slabs = stage.plan.slabs(stage.grid.roi(block))
        for number, roi in enumerate(slabs):
            before_pass(len(slabs) - 1 - number)
            values = self._source.read(roi)
            self._outputs.check_run_id()  # the chunks of a deleted array read as zeros
            _check_is_ours(stage.volume)
            self._checksums.record(stage.number, block, checksum([values], number))
            with stopping_at_lasting_faults(str(stage.volume.path)):
                self._write(roi, values)
            del values  # before the next slab needs the memory

    def write(self, index: int, result: None) -> list[int]:
        return []

    def _write(self, roi: Roi, values: NDArray[Any]) -> None:
        region = self._scale[(slice(None), *roi.to_slices())]
        region.write(values, can_reference_source_data_indefinitely=True).result()


class _InfoWriter(BlockProcessor):
    """Writes `info` as the one block of its stage."""

    def __init__(self, volume: PrecomputedVolume) -> None:
        self._volume = volume

    def read(self, index: int) -> None:
        return None

    def write(self, index: int, result: None) -> list[int]:
        _check_is_ours(self._volume)
        with stopping_at_lasting_faults(str(self._volume.path)):
            self._volume.write_info()
        return []


def volumes_among(stages: Sequence[Stage]) -> list[PrecomputedInfo]:
    """Return the last stage of each precomputed volume."""
    return [stage for stage in stages if isinstance(stage, PrecomputedInfo)]


def _check_is_ours(volume: PrecomputedVolume) -> None:
    if not volume.is_ours():
        raise StopRunError(f"{volume.path} was deleted or replaced during the run.")
