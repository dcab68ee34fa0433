"""The stages of a segmentation in a worker."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import BlockGrid, slices_of
from blockpredict.machine.process import release_freed_memory
from blockpredict.outputs.arrays import Outputs
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.mask_record import MaskRecord
from blockpredict.stages.marks import Marks
from blockpredict.stages.output_stage import BlockWriter
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext
from blockpredict.tasks.segment.merge_tree import MergeTree
from blockpredict.tasks.segment.merging import Objects, ReadTables, merge_by_seed, merge_fragments
from blockpredict.tasks.segment.methods import BlockInput, Method
from blockpredict.tasks.segment.piece_files import Tables, write_tables
from blockpredict.tasks.segment.pieces import Pieces
from blockpredict.tasks.segment.stages import Cut, Grow, Merge, Relabel
from blockpredict.tasks.segment.whole import merge_first_pieces, relabelled
from blockpredict.volumes.sources import Sources


def read_block(plan: Plan, sources: Sources, block: Roi, read: Roi) -> BlockInput:
    """Read the input and the mask in `read`. Both regions are of the output array."""
    mask = sources.mask_on(plan)
    inside = mask.read(read + plan.corner) if mask else None
    return BlockInput(block, read, sources.inputs[0].read(read + plan.corner), inside)


class _FromInput(BlockProcessor):
    """The base of the processors that read the job's input, and store pieces."""

    def __init__(self, stage: Cut | Grow, context: StageContext) -> None:
        self._plan, self._grid, self._files = stage.plan, stage.grid, stage.files(context.folder)
        self._method, self._outputs = Method(stage.plan), Outputs(stage.plan)
        self._owns_sources = context.sources is None
        self._sources = context.sources or Sources(stage.plan.config)
        self._sources.check_volumes(stage.plan)
        self._mask_record = MaskRecord(context.folder, stage.plan)

    def _read(self, index: int, context: int) -> BlockInput:
        if mask := self._sources.mask_on(self._plan):
            self._mask_record.check_block(mask, index)
        block = self._grid.roi(index)
        return read_block(
            self._plan, self._sources, block, self._method.with_context(block, context)
        )

    def write(self, index: int, result: Pieces | None) -> list[int]:
        self._outputs.check_run_id()
        if result:
            write_tables(self._files.file(index), {"labels": result.labels, **result.tables})
        return []

    def close(self) -> None:
        if self._owns_sources:
            self._sources.close()


class Cutter(_FromInput):
    """Cuts blocks into pieces, unless a file made from the very same input is at hand."""

    def __init__(self, stage: Cut, context: StageContext) -> None:
        super().__init__(stage, context)
        self._context = stage.context

    def read(self, index: int) -> tuple[int, BlockInput]:
        return index, self._read(index, self._context)

    def compute(
        self, block: tuple[int, BlockInput], before_pass: Callable[[int], None]
    ) -> Pieces | None:
        index, given = block
        digest = given.digest()
        if self._files.reuses(self._files.file(index), digest):
            return None
        if not self._plan.firm_edges:
            self._files.file(index).unlink(missing_ok=True)
            raise StopRunError(
                f"The fragments of {self._plan.describe_block(index)} must be made again, and "
                "would not fit those of the earlier release that began this run. "
                "To segment it all again, use --overwrite."
            )
        pieces = self._method.first_pieces(given)
        pieces.tables["input"] = digest
        return pieces


class _Labels:
    """Reads the labels that a merge has given to the voxels of any block."""

    def __init__(self, stage: Stage, folder: RunFolder) -> None:
        merge = stage.needs
        assert isinstance(merge, Merge)
        self._files, self._grid = merge.source.files(folder), merge.source.grid
        objects = Tables(merge.file(folder))
        self._starts, self._objects = objects["starts"], objects["labels"]

    def of_block(self, index: int, dtype: Any, part: Roi | None = None) -> NDArray[Any]:
        block = self._grid.roi(index)
        part = part or block
        begin, end = self._starts[index : index + 2]
        if begin == end:  # no pieces, as in a masked block
            return np.zeros(part.shape, dtype)
        labels = Tables(self._files.file(index))["labels"][slices_of(part, block)]
        return relabelled(labels, self._objects[begin:end], dtype)

    def within(self, roi: Roi) -> NDArray[np.int64]:
        labels, side = np.empty(roi.shape, np.int64), Coordinate(self._grid.block_shape)
        cells = roi.snap_to_grid(side) / side
        for cell in itertools.product(*map(range, cells.begin, cells.end)):
            index = int(np.ravel_multi_index(cell, self._grid.counts))
            part = self._grid.roi(index).intersect(roi)
            labels[slices_of(part, roi)] = self.of_block(index, np.int64, part)
        return labels


class Grower(_FromInput):
    """Grows seeds within each block and as far around it as they can reach."""

    def __init__(self, stage: Grow, context: StageContext) -> None:
        super().__init__(stage, context)
        self._seeds = _Labels(stage, context.folder)

    def read(self, index: int) -> tuple[BlockInput, NDArray[np.int64]]:
        given = self._read(index, self._method.settings.steps)
        return given, self._seeds.within(given.read)

    def compute(
        self, block: tuple[BlockInput, NDArray[np.int64]], before_pass: Callable[[int], None]
    ) -> Pieces:
        return self._method.grown_pieces(*block)


class Merger(BlockProcessor):
    """Holds the tables of all pieces, but never their voxels."""

    def __init__(self, stage: Merge, context: StageContext) -> None:
        self._stage, self._folder, self._note = stage, context.folder, context.note
        self._method, self._files = Method(stage.plan), stage.source.files(context.folder)

    def read(self, index: int) -> NDArray[np.bool_]:
        return Marks(self._folder, self._stage.plan).masked(0)

    def compute(self, block: NDArray[np.bool_], before_pass: Callable[[int], None]) -> Objects:
        source = self._stage.source
        release_freed_memory()  # of the blocks before

        @functools.lru_cache(8)
        def tables(index: int) -> Tables | None:
            before_pass(0)
            return None if block[index] else Tables(self._files.file(index))

        if isinstance(source, Grow):
            return merge_by_seed(source.grid, tables, self._method.settings.min_size)
        return merge_first_pieces(self._method, source.grid, tables, self._tree)

    def _tree(self, grid: BlockGrid, read: ReadTables) -> MergeTree:
        """Return the stored tree if it is of these very pieces. Else make it, and store it."""
        hashed, file = xxhash.xxh3_128(), self._files.tree_file
        for index, tables in enumerate(map(read, range(len(grid)))):
            if tables is not None:
                hashed.update(index.to_bytes(8) + tables["input"].tobytes())
        digest = np.frombuffer(hashed.digest(), np.uint8)
        if self._files.reuses(file, digest):
            stored = Tables(file)
            return MergeTree(stored["fragments"], stored["merges"])
        tree = merge_fragments(grid, read)
        write_tables(file, {"input": digest, **vars(tree)})
        return tree

    def write(self, index: int, result: Objects) -> list[int]:
        output, count = self._stage.plan.outputs[0], len(result.measures)
        if self._stage.name == "merge":
            if count > np.iinfo(output.dtype).max:
                raise StopRunError(
                    f"There are {count:,} objects, too many for output.dtype {output.dtype}. "
                    "Set a wider one, and run with --overwrite, which keeps the pieces."
                )
            if not count:
                self._note(f"{output.path} has no objects. Check segment.threshold and min_size.")
        Outputs(self._stage.plan).check_run_id()
        write_tables(self._stage.file(self._folder), vars(result))
        if isinstance(self._stage.source, Cut):
            self._files.forget_others()
        return []


class Relabeller(BlockProcessor):
    """Writes the finest level of a segmentation."""

    def __init__(self, stage: Relabel, context: StageContext) -> None:
        self._labels, self._dtype = _Labels(stage, context.folder), stage.plan.outputs[0].dtype
        self._writer = BlockWriter(stage, context.folder)

    def read(self, index: int) -> NDArray[Any]:
        return self._labels.of_block(index, self._dtype)

    def write(self, index: int, result: NDArray[Any]) -> list[int]:
        self._writer.write(index, 0, [result[np.newaxis]])
        return []
