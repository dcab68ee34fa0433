"""Choosing the shapes of blocks, slabs and chunks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from blockpredict.config import key_of
from blockpredict.config.quantities import format_amount
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Triple, ceil_div, round_up, triple
from blockpredict.geometry.shards import SHARD_BYTES, chunks_per_shard, shard_of_blocks
from blockpredict.geometry.wide_pieces import WidePieces
from blockpredict.machine.devices import worker_count
from blockpredict.tasks.predict.default_block import default_block
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.workload import THINNEST_SLAB, Workload
from blockpredict.tasks.zarr_layout import CHUNK_BYTES

ONE_CHUNK_BYTES = 8e6
_LARGEST_SLAB_BYTES = 64e9
_LEAST_SLAB_BYTES = 16e6  # a few chunks, to be compressed side by side
# A slab's thickness, in overlaps of its tiles. A sweep repeats none, but may fall back to tiles.
_OVERLAPS_PER_SWEPT_SLAB = 2
_OVERLAPS_PER_TILED_SLAB = 4
# How much a default block's side may grow to end on the model's grid. One of several slabs is
# already near the limits of a worker's memory, and loses little if it is off the grid.
_ALIGNING_GROWTH = 1.25
_ALIGNING_GROWTH_IF_LARGE = 1.02
# Reading each input chunk more often than this gets a warning, if it adds up to so many bytes.
_MOST_READS_OF_A_CHUNK = 4
_NOTABLE_READ_BYTES = 10e9


@dataclass(frozen=True)
class Layout:
    """How the outputs are cut up. Blocks and slabs are whole chunks of every output."""

    block_shape: Triple
    chunks: list[Triple]  # of each output
    slab_axis: int
    slab_rows: int | None  # None if a block is one slab


def choose_layout(
    work: Workload,
    given_block: Triple | None,
    given_chunks: Sequence[Triple | None],
    sharded: Sequence[int] = (),
) -> Layout:
    """Choose the shapes that the config leaves open. A given block grows to whole chunks.

    For the outputs in `sharded`, shards take the place of chunks, and are then cut into those.
    """
    files = list(given_chunks)
    work = replace(work, given_sides=_common_sides(files))
    target = triple(list(map(min, given_block or default_block(work), work.shape)))
    for index in sharded:
        if chunk := given_chunks[index]:
            slab, axis = list(target), work.slab_axis(target)
            slab[axis] = min(slab[axis], _slab_rows(work, target, axis, thickest=True))
            files[index], target = shard_of_blocks(
                chunk, work.shape, work.output_bytes[index], target, triple(slab), bool(given_block)
            )
    given_sides, axis = _common_sides(files), work.slab_axis(target)
    is_large = work.is_large(target)
    least_parts = [1, 1, 1]
    if is_large:
        least_parts[axis] = ceil_div(target[axis], _slab_rows(work, target, axis, thickest=True))
    free = [index for index, chunks in enumerate(given_chunks) if chunks is None]
    # A block that grew to whole chunks would leave the grid of windows, and repeat twice as many.
    stays = [not given_block and work.is_on_grid(target, i) for i in range(3)]
    voxel_bytes = {index: work.output_bytes[index] for index in free}
    voxel_bytes |= {i: voxel_bytes[i] * CHUNK_BYTES / SHARD_BYTES for i in sharded if i in free}
    file_splits = _splits(target, least_parts, voxel_bytes, stays)
    splits = dict(file_splits)
    for index in (index for index in sharded if index in free):
        inner = chunks_per_shard(list(map(ceil_div, target, splits[index])), work.shape, stays)
        splits[index] = [a * b for a, b in zip(splits[index], inner, strict=True)]
    growth = _ALIGNING_GROWTH_IF_LARGE if is_large else _ALIGNING_GROWTH
    block = []
    for i, length in enumerate(target):
        multiple = math.lcm(given_sides[i], *(parts[i] for parts in splits.values()))
        aligned = math.lcm(multiple, work.unit(i))
        if (
            not given_block
            and length < work.shape[i]
            and round_up(length, aligned) <= growth * length
        ):
            multiple = aligned
        block.append(round_up(length, multiple))
    chunks = [
        given or triple([n // parts for n, parts in zip(block, splits[index], strict=True)])
        for index, given in enumerate(given_chunks)
    ]
    sides = (f[axis] if f else block[axis] // file_splits[i][axis] for i, f in enumerate(files))
    whole_files = math.lcm(*sides)
    rows = max(1, _slab_rows(work, target, axis) // whole_files) * whole_files
    slab_rows = rows if rows < min(block[axis], work.shape[axis]) else None
    layout = Layout(triple(block), chunks, axis, slab_rows)
    _check_size(work, layout)
    return layout


def _common_sides(shapes: Sequence[Triple | None]) -> Triple:
    return triple([math.lcm(*(shape[i] for shape in shapes if shape)) for i in range(3)])


def _slab_rows(work: Workload, block: Triple, axis: int, thickest: bool = False) -> int:
    """Return the thickness of a block's slabs, chunks aside: the best, or the most affordable."""
    affordable, overlap = max(THINNEST_SLAB, work.most_rows(block, axis)), work.overlap_rows(axis)
    if not work.streams(block):
        return max(affordable, _OVERLAPS_PER_TILED_SLAB * overlap)
    if thickest or axis not in work.narrow_axes:
        return affordable
    row_bytes = work.voxel_bytes * math.prod(block) / block[axis]
    wanted = max(_OVERLAPS_PER_SWEPT_SLAB * overlap, math.ceil(_LEAST_SLAB_BYTES / row_bytes))
    return min(affordable, wanted)


def _splits(
    block: Triple, least: Sequence[int], voxel_bytes: dict[int, float], stays: Sequence[bool]
) -> dict[int, list[int]]:
    """Return each output's number of chunks per block, along each axis.

    An output with more bytes per voxel cuts a lighter one's chunks further. A side that `stays`
    is cut only into equal parts.
    """

    def fitting(axis: int, count: int, base: int = 1) -> int:
        counts = range(count, block[axis] // base + 1) if stays[axis] else ()
        return next((n for n in counts if block[axis] % (base * n) == 0), count)

    splits: dict[int, list[int]] = {}
    least = list(map(fitting, range(3), least))
    parts = list(least)
    for index in sorted(voxel_bytes, key=voxel_bytes.__getitem__):
        base, cuts = (list(parts), [1, 1, 1]) if splits else ([1, 1, 1], list(least))
        total = math.prod(block) * voxel_bytes[index]
        limit = ONE_CHUNK_BYTES if total < ONE_CHUNK_BYTES else 1.3 * CHUNK_BYTES
        while total / math.prod(parts) > limit and (
            cuttable := [i for i in range(3) if block[i] >= 2 * parts[i]]
        ):
            longest = max(cuttable, key=lambda i: block[i] / parts[i])
            cuts[longest] = fitting(longest, cuts[longest] + 1, base[longest])
            parts[longest] = base[longest] * cuts[longest]
        splits[index] = list(parts)
    return splits


def rereading_warnings(plan: PredictPlan) -> Iterator[str]:
    """Name each input whose chunks are so much wider than a block that reading is repeated."""
    asked, own = plan.block_shape[-plan.ndim :], inference_of(plan).on_model_grid
    voxels = own.roi.size / math.prod(axis.scale for axis in own.model.axes)
    for index, source in enumerate(own.inputs):
        info, key = source.info, key_of("input", index, len(own.inputs))
        pieces = WidePieces(info, own.planes.block_axes, triple(own.roi.shape))
        reads = pieces.sharers(own.block_shape)
        count = round(pieces.decodes(own.block_shape, worker_count(plan.config.workers)))
        total = count * voxels * pieces.voxel_bytes
        if count > _MOST_READS_OF_A_CHUNK and total > _NOTABLE_READ_BYTES:
            wide = " and ".join(name for name, n in zip("zyx", reads, strict=True) if n > 1)
            yield (
                f"{key} is stored in chunks of {list(info.chunk_shape[-plan.ndim :])}, so blocks "
                f"of {list(asked)} read each chunk about {count} times. "
                f"If reading is slow, widen blocks.shape along {wide}, or copy the input to zarr "
                "with chunks that are smaller than a block."
            )


def _check_size(work: Workload, layout: Layout) -> None:
    """Refuse blocks that are too large for a worker."""
    block = layout.block_shape
    slab = list(map(min, block, work.shape))
    slab[layout.slab_axis] = layout.slab_rows or slab[layout.slab_axis]
    size = math.prod(slab) * work.voxel_bytes
    if size > _LARGEST_SLAB_BYTES:
        raise ConfigError(
            f"A block of {list(block)} holds {format_amount(size, 'B')} at once; the limit is "
            f"{format_amount(_LARGEST_SLAB_BYTES, 'B')}. Lower blocks.shape, or give chunks that "
            "divide each other."
        )
