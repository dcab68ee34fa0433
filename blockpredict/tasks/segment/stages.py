"""The stages of a segmentation: cut blocks into fragments, merge those, and write the labels."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import xxhash
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import BlockGrid, Triple, slices_of
from blockpredict.machine.process import release_freed_memory
from blockpredict.outputs.arrays import Outputs
from blockpredict.stages.output_stage import Arrays, OutputStage
from blockpredict.stages.stage import (
    BlockProcessor,
    Stage,
    StageContext,
    Written,
    same_blocks,
    whole_volume,
)
from blockpredict.tasks.segment.block_files import (
    BlockFiles,
    KeptSeries,
    MergeFiles,
    ReusableFiles,
    StoredTables,
    write_tables,
)
from blockpredict.tasks.segment.block_input import BlockInput, read_block, with_context
from blockpredict.tasks.segment.filling import filled
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.merged_labels import MergedLabels, in_pages
from blockpredict.tasks.segment.merging import FragmentTables, Tables
from blockpredict.tasks.segment.numbering import Objects
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.ranges import Scratch
from blockpredict.tasks.segment.reports import store_report
from blockpredict.volumes.sources import Sources

_WORKING_BYTES_PER_VOXEL = 24
_VOXELS_PER_TIMEOUT = 2e9  # that a merge surely handles within the shortest default timeout


class Pass(NamedTuple):
    """One pass of a method over the input: a cut and a merge, with the names of their stages."""

    name: str
    context: Triple
    label_block: Callable[[BlockInput], Fragments]
    merge_name: str
    merge: Callable[[FragmentTables], Objects]
    report: Callable[[Counter[str]], Iterable[str]] | None = None  # see `Method.report`
    # What a later pass is given of the one before: its objects with the input, its objects alone,
    # or with the input its fragments, which are then never merged.
    takes: Literal["objects", "labels", "fragments"] = "objects"


@dataclass(frozen=True, eq=False, kw_only=True)
class Cut(Stage[SegmentPlan]):
    """Cuts each block into fragments."""

    reads_input = skips_masked = True

    product: BlockFiles
    how: Pass

    @classmethod
    def _of_run(cls, plan: SegmentPlan, how: Pass, **own: Any) -> Self:
        """Return a cut whose fragments are kept for this run only."""
        name, title, blocks = how.name, how.name.capitalize(), plan.blocks()
        files = BlockFiles.of_run(plan, f"{name}-pieces", blocks)
        return cls(plan=plan, name=name, title=title, blocks=blocks, product=files, how=how, **own)

    def mask_region(self, block: Roi) -> Roi:
        return with_context(self.plan, block, self.how.context)

    def input_region(self, block: Roi, time: int) -> Roi:
        return self.mask_region(block) + self.plan.corner

    @property
    def block_bytes(self) -> int:
        block, info = self.blocks.roi(0).shape, self.plan.inputs[0].info
        read = np.minimum(np.add(block, 2 * np.array(self.how.context)), self.plan.shape).prod()
        stored = int(read) * info.channels * np.dtype(info.dtype).itemsize * self.reads_input
        return max(math.prod(block) * _WORKING_BYTES_PER_VOXEL, 2 * stored)

    def read(self, sources: Sources, index: int) -> BlockInput:
        """Read a block with its context. `sources` are at its time point."""
        block, time = self.blocks.roi(index), self.blocks.time(index)
        return read_block(self.plan, sources, block, self.how.context, time)

    def tables(self, context: StageContext, check: Callable[[], None]) -> FragmentTables:
        """Return the stored fragments of a time point. `check` is called before each file."""
        outside, first = context.outside(), context.time * self.blocks.per_time

        @functools.lru_cache(8)
        def read(number: int) -> Tables | None:
            check()
            return None if outside[number] else StoredTables(self.product.file(first + number))

        return FragmentTables(self.plan.grid(), read, Scratch.of(self.plan, check))

    def clean_up(self) -> None:
        """Delete what it no longer needs, now that its fragments are merged."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FirstCut(Cut):
    """A cut of the input alone. Its fragments outlast the run, for other thresholds."""

    product: ReusableFiles

    @classmethod
    def of(cls, plan: SegmentPlan, how: Pass, settings: Mapping[str, Any]) -> Self:
        """`settings` are those on which the fragments depend."""
        files, title = ReusableFiles(plan, settings), how.name.capitalize()
        return cls(
            plan=plan, name=how.name, title=title, blocks=plan.blocks(), product=files, how=how
        )

    def tables(self, context: StageContext, check: Callable[[], None]) -> FragmentTables:
        fragments = super().tables(context, check)

        def kept() -> KeptSeries:
            hashed = xxhash.xxh3_128()
            for number, tables in fragments.of_each_block():
                hashed.update(repr((number, [*tables])).encode() + tables["input"].tobytes())
            return KeptSeries(self.product, context.time, np.frombuffer(hashed.digest(), np.uint8))

        return replace(fragments, kept=kept)

    def clean_up(self) -> None:
        self.product.forget_others()

    def open(self, context: StageContext) -> BlockProcessor:
        return FirstCutter(self, context)


@dataclass(frozen=True, eq=False, kw_only=True)
class LaterCut(Cut):
    """A cut that is also given the objects of an earlier merge."""

    earlier: "Merge"

    @classmethod
    def of(cls, earlier: "Merge", how: Pass) -> Self:
        needs = (whole_volume(earlier), whole_volume(earlier.cut))
        return cls._of_run(earlier.plan, how, needs=needs, earlier=earlier)

    def open(self, context: StageContext) -> BlockProcessor:
        return _LaterCutter(self, context)


class LabelCut(LaterCut):
    """A cut that is given only the objects of an earlier merge."""

    reads_input = False

    def read(self, sources: Sources, index: int) -> BlockInput:
        block = self.blocks.roi(index)
        read = self.mask_region(block)
        return BlockInput(block, read, np.zeros(0), None, self.plan.inputs[0].normalization)


@dataclass(frozen=True, eq=False, kw_only=True)
class Recut(Cut):
    """A cut that is also given the fragments of an earlier cut, in any block."""

    earlier: Cut

    @classmethod
    def of(cls, earlier: Cut, how: Pass) -> Self:
        needs = (whole_volume(earlier),)
        return cls._of_run(earlier.plan, how, needs=needs, earlier=earlier)

    def clean_up(self) -> None:
        self.earlier.clean_up()

    def open(self, context: StageContext) -> BlockProcessor:
        return _Recutter(self, context)


@dataclass(frozen=True, eq=False, kw_only=True)
class Merge(Stage[SegmentPlan]):
    """Joins the fragments of a cut into objects. Each time point is one block, on one worker."""

    product: MergeFiles
    cut: Cut
    how: Pass

    @classmethod
    def of(cls, cut: Cut, how: Pass | None = None) -> Self:
        """`how` gives it another name and merge than those of the cut's own pass."""
        plan, name = cut.plan, (how := how or cut.how).merge_name
        return cls(
            plan=plan,
            name=name,
            title=name.capitalize(),
            blocks=BlockGrid(plan.shape, plan.shape, plan.time_count),
            product=MergeFiles(plan, name),
            needs=(whole_volume(cut),),
            cut=cut,
            how=how,
        )

    def labels(self, time: int) -> MergedLabels:
        """Open the labels of a time point, once it is merged."""
        return MergedLabels(self.cut.blocks, self.cut.product, self.product, time)

    @property
    def block_bytes(self) -> int:
        return self.cut.block_bytes

    def timeout_seconds(self) -> float:
        blocks = self.plan.config.blocks
        longer = 1 if blocks.timeout else max(1, math.prod(self.plan.shape) / _VOXELS_PER_TIMEOUT)
        return blocks.timeout_seconds * longer

    def describe_block(self, index: int) -> str:
        return "the merge of all fragments" + _at(self.plan, index)

    def open(self, context: StageContext) -> BlockProcessor:
        return Merger(self, context)


@dataclass(frozen=True, eq=False, kw_only=True)
class Relabel(OutputStage[SegmentPlan]):
    """Writes each block with the labels of its fragments' objects."""

    skips_masked = True

    merge: Merge

    @classmethod
    def of(cls, merge: Merge) -> Self:
        fills = any(merge.plan.fill)
        return cls(
            plan=merge.plan,
            name="s0",
            title="Labels",
            blocks=merge.plan.blocks(),
            product=Arrays(merge.plan),
            needs=(whole_volume(merge), (whole_volume if fills else same_blocks)(merge.cut)),
            merge=merge,
        )

    def open(self, context: StageContext) -> BlockProcessor:
        return Relabeller(self, context)


class _Cutter(BlockProcessor):
    def __init__(self, stage: Cut, context: StageContext) -> None:
        self._cut, self._sources, self._outputs = stage, context.sources, Outputs(stage.plan)

    def write(self, index: int, result: Fragments | None) -> Written:
        self._outputs.check_run_id()
        if result:
            write_tables(self._cut.product.file(index), {"labels": result.labels, **result.tables})
        return Written()


class FirstCutter(_Cutter):
    """Cuts a block, unless a file made from the very same input is at hand."""

    _cut: FirstCut

    def read(self, index: int) -> tuple[int, BlockInput]:
        return index, self._cut.read(self._sources, index)

    def compute(
        self, block: tuple[int, BlockInput], before_pass: Callable[[int], None]
    ) -> Fragments | None:
        (index, given), files = block, self._cut.product
        digest = given.digest()
        if files.reuses(files.file(index), digest):
            return None
        if not self._cut.plan.firm_edges:
            files.file(index).unlink(missing_ok=True)
            raise StopRunError(
                f"The fragments of {self._cut.describe_block(index)} must be made again, and "
                "would not fit those of the earlier release that began this run. "
                "To segment it all again, use --overwrite."
            )
        fragments = self._cut.how.label_block(given)
        fragments.tables["input"] = digest
        return fragments


class _LaterCutter(_Cutter):
    def __init__(self, stage: LaterCut, context: StageContext) -> None:
        super().__init__(stage, context)
        self._earlier = stage.earlier.labels(context.time)

    def read(self, index: int) -> BlockInput:
        given = self._cut.read(self._sources, index)
        return replace(given, earlier=self._earlier.within(given.read, np.int64))

    def compute(self, block: BlockInput, before_pass: Callable[[int], None]) -> Fragments:
        return self._cut.how.label_block(block)


class _Recutter(_Cutter):
    def __init__(self, stage: Recut, context: StageContext) -> None:
        super().__init__(stage, context)
        self._fragments = stage.earlier.tables(context, lambda: None)

    def read(self, index: int) -> BlockInput:
        return replace(self._cut.read(self._sources, index), fragments=self._fragments)

    def compute(self, block: BlockInput, before_pass: Callable[[int], None]) -> Fragments:
        return self._cut.how.label_block(block)


class Merger(BlockProcessor):
    """Merges a time point within `segment.memory`. It reads tables of fragments, never voxels."""

    computes_alone = True  # a worker has the memory for one merge at a time

    def __init__(self, stage: Merge, context: StageContext) -> None:
        self._stage, self._context = stage, context

    def compute(self, block: int, before_pass: Callable[[int], None]) -> None:
        release_freed_memory()  # of the blocks before
        stage, note = self._stage, self._context.note
        output, at = stage.plan.outputs[0], _at(stage.plan, block)
        fragments = stage.cut.tables(self._context, lambda: before_pass(0))
        if stage.how.report:
            store_report(stage.plan, block, texts := [*stage.how.report(fragments.counters())])
            for text in texts:
                note(f"{output.path}{at}: {text}")
        objects = stage.how.merge(fragments)
        if stage.name == "merge":
            if objects.count > np.iinfo(output.dtype).max:
                raise StopRunError(
                    f"There are {objects.count:,} objects{at}, too many for output.dtype "
                    f"{output.dtype}. Set a wider one, and run with --overwrite, which keeps the "
                    "fragments."
                )
            if not objects.count:
                key = "threshold" if stage.plan.settings.has_threshold else "args, input.normalize"
                note(f"{output.path} has no objects{at}. Check segment.{key} and min_size.")
        Outputs(stage.plan).check_run_id()
        write_tables(stage.product.file(block), in_pages(objects, len(fragments.grid)))
        del objects
        release_freed_memory()

    def write(self, index: int, result: None) -> Written:
        self._stage.cut.clean_up()
        return Written()


class Relabeller(BlockProcessor):
    """Writes the finest level of a segmentation."""

    def __init__(self, stage: Relabel, context: StageContext) -> None:
        self._stage, self._labels = stage, stage.merge.labels(context.time)
        self._sources, self._outputs = context.sources, Outputs(stage.plan, 0, context.time)

    def read(self, index: int) -> NDArray[Any]:
        plan, block = self._stage.plan, self._stage.blocks.roi(index)
        around = with_context(plan, block, plan.fill)
        mask = self._sources.mask_on(plan) if any(plan.fill) else None
        inside = mask.read(around + plan.corner) if mask else None
        labels = self._labels.within(around, plan.outputs[0].dtype)
        return filled(labels, inside, plan.fill)[slices_of(block, around)]

    def write(self, index: int, result: NDArray[Any]) -> Written:
        return Written(self._outputs.write(self._stage.blocks.roi(index), [result[np.newaxis]]))


def _at(plan: SegmentPlan, time: int) -> str:
    return f" at t {time}" if plan.time_points else ""
