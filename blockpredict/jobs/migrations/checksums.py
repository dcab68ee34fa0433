"""Blocks that an old release stored, which have a checksum for each slab and none for a chunk."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from blockpredict.config import is_url
from blockpredict.errors import describe
from blockpredict.geometry.blocks import Flags
from blockpredict.jobs.migrations.stored_plans import is_old
from blockpredict.outputs.chunks import Chunks
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord, Entries
from blockpredict.stages.job_record import JobRecord
from blockpredict.stages.output_stage import Arrays
from blockpredict.stages.stage import Stage

SLAB_PART = -1


def damage(stage: Stage[Plan], index: int, entries: Entries) -> str | None:
    """Return `Product.damage`, also for a block that an old release stored."""
    checksums = entries.checksums(index)
    if checksums.keys() != {SLAB_PART}:
        return stage.product.damage(index, entries)
    try:
        if _matches(_slabs(stage, index), checksums[SLAB_PART]):
            return None
    except (ValueError, OSError) as error:
        return f"it can't be read: {describe(error)}"
    return "a chunk was deleted or altered since it was written"


def lost_chunks(plan: Plan, level: int, record: BlockRecord, seconds: float = math.inf) -> Flags:
    """Return the old blocks of a level that have lost a file, as far as the time goes."""
    lost, end = np.zeros(record.count, bool), time.monotonic() + seconds
    for index, is_intact in _judged(plan, level, record):
        lost[index] = not is_intact
        if time.monotonic() > end:
            break
    return lost


def renew_checksums(record: JobRecord) -> None:
    """Give checksums of chunks to the old blocks that lack a file, so they are not read again."""
    plan = record.plan
    for name, stage in record.stages.items():
        if stage.level is not None:
            own = record.of[name]
            whole = (index for index, is_intact in _judged(plan, stage.level, own) if is_intact)
            entries = ((index, *each) for index in whole for each in stage.product.read_back(index))
            own.add(entries, plan.generation, "none")


def _judged(plan: Plan, level: int, record: BlockRecord) -> Iterator[tuple[int, bool]]:
    """Yield each old block that lacks a file, and whether that chunk was all zeros."""
    if not is_old(plan):
        return
    by_slab, entries, arrays = record.done(), record.read(), Arrays(plan, level)
    by_slab &= entries.made_from(SLAB_PART) != 0
    by_slab[entries.written()["block"]] = False
    if not by_slab.any() or arrays.lost_outputs(True):
        return
    for index in _lacking_files(plan, level, np.flatnonzero(by_slab)).tolist():
        if (checksums := entries.checksums(index)).keys() == {SLAB_PART}:
            try:
                yield index, _matches(_of_arrays(plan, arrays, index), checksums[SLAB_PART])
            except (ValueError, OSError):
                yield index, False


def _lacking_files(plan: Plan, level: int, blocks: NDArray[np.intp]) -> NDArray[np.intp]:
    grid, lacking = plan.grid(level), [blocks[:0]]
    corners = np.column_stack(np.unravel_index(blocks % len(grid), grid.counts)) * grid.block_shape
    for output in plan.outputs_at(level):
        if output.has_blocks and not is_url(output.blocks_path):
            chunks = Chunks(plan, output, level)
            within = list(chunks.meeting(grid.roi(0)))
            having = [blocks[(corners + chunk.begin < grid.shape).all(1)] for chunk in within]
            parts = np.repeat([chunks.place(c, 0)[1] for c in within], list(map(len, having)))
            lacking.append(chunks.blocks_lacking_files(np.concatenate(having), parts))
    return np.unique(np.concatenate(lacking))


def _slabs(stage: Stage[Plan], index: int) -> Iterator[Sequence[NDArray[Any]]]:
    """Only the outputs' arrays and the scales of a precomputed volume had such checksums."""
    if isinstance(stage.product, Arrays):
        return _of_arrays(stage.plan, stage.product, index)
    scale, slabs = cast(Any, stage.product).store, stage.plan.slabs(stage.blocks.roi(index))
    return ([scale[:, *roi.to_slices()].read().result()] for roi in slabs)


def _of_arrays(plan: Plan, arrays: Arrays, index: int) -> Iterator[Sequence[NDArray[Any]]]:
    for roi in plan.slabs(plan.blocks(arrays.level).roi(index)):
        yield [array.read(roi) for array in arrays.arrays(index)]


def _matches(slabs: Iterable[Sequence[NDArray[Any]]], checksums: set[int]) -> bool:
    """A checksum covers a slab's values in all outputs, and is seeded with the slab's number."""
    for number, arrays in enumerate(slabs):
        state = xxhash.xxh3_64(seed=number)
        for values in arrays:
            state.update(np.ascontiguousarray(values).data)
        if state.intdigest() not in checksums:
            return False
    return True
