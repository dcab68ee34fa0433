"""Choosing the shapes of blocks and chunks."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import DEFAULT_TIMEOUT_SECONDS, key_of
from blockpredict.config.quantities import format_amount
from blockpredict.errors import ConfigError
from blockpredict.machine.devices import most_tile_voxels
from blockpredict.plans.cost import Cost
from blockpredict.plans.geometry import AxisGeometry, AxisTiler, Triple, ceil_div, round_up, triple
from blockpredict.plans.plan import Plan
from blockpredict.plans.tiling import cheapest_tiling
from blockpredict.stages.block_time import TILE_BYTES, USUAL_BLOCK_FLOPS

CHUNK_BYTES = 5e6
ONE_CHUNK_BYTES = 8e6
# A worker holds about three blocks, with their input.
_DEFAULT_BLOCK_BYTES = 1e9
# Blending holds one block's sums, on the device and beside its tiles.
_DEFAULT_SUM_BYTES = 4e9
_LARGEST_BLOCK_BYTES = 64e9
_MOST_BLOCKS = 10**8
# With n blocks for each worker, this over n is what start, end and an interruption cost.
_UNEVENNESS = 0.4
# While less than this share of its arithmetic is useful, a block may cost more than usual:
_POOR_USEFUL_SHARE = 0.5
_MOST_USUAL_BLOCKS = 20  # an hour or two, which an interruption loses
_MOST_SMALLEST_BLOCKS = 8  # for a net whose context alone costs nearly that
_LEAST_FLOPS = 1e9  # what handing out, reading and writing a block is worth
_LONGEST_TILED = 2**13  # the cost of a longer side is extrapolated: tiling it takes long
_ENOUGH_USEFUL_SHARE = 0.93
_ENOUGH_BYTES = 64e6
# Reading each input chunk more often than this gets a warning, if it adds up to so many bytes.
_MOST_READS_OF_A_CHUNK = 4
_NOTABLE_READ_BYTES = 10e9


@dataclass(frozen=True)
class Workload:
    """What a job asks of its workers, as far as that bears on the shape of blocks."""

    shape: Triple
    axes: Sequence[AxisGeometry]
    overlap: float | None
    cost: Cost
    input_bytes: float  # per output voxel
    output_bytes: Sequence[int]  # per voxel, of each output
    sum_bytes: int  # per voxel, while tiles are blended
    workers: int
    job_seconds: float  # a cluster job's time limit, or infinity
    on_cpu: bool
    precision: str

    def flops(self, block: Sequence[int]) -> float:
        """Of a block inside the volume, if the device can take it in one tile."""
        sizes, count = [], 1.0
        for axis, length in zip(self.axes, block, strict=True):
            size = min(axis.size_for(length + sum(axis.halo)), axis.max_size)
            sizes.append(size)
            if self.overlap is not None and axis.is_fixed:
                count *= (length / axis.output_size(size) + 1) / (1 - self.overlap)
            elif size == axis.max_size:
                count *= ceil_div(length, axis.advance(size))
        return float(self.cost.flops(sizes)) * count

    def tiled_flops(self, block: Sequence[int]) -> float:
        """The same on real devices, as the mean for a small and a large one."""
        if any(axis.is_fixed for axis in self.axes):
            return self.flops(block)
        tilers = [AxisTiler(axis, 2**40) for axis in self.axes]
        part = [min(length, _LONGEST_TILED) for length in block]
        roi = Roi([2**20 * axis.output_step for axis in self.axes], part)
        memories = TILE_BYTES["cpu" if self.on_cpu else "gpu"]
        limits = [most_tile_voxels(self.cost, self.precision, memory) for memory in memories]
        flops = statistics.fmean(cheapest_tiling(tilers, self.cost, roi, n).flops for n in limits)
        return flops * (math.prod(block) / math.prod(part))

    def useful_share(self, block: Sequence[int]) -> float:
        scale = math.prod(axis.scale for axis in self.axes)
        return self.cost.flops_per_voxel * math.prod(block) / float(scale) / self.flops(block)

    def unit(self, index: int) -> int:
        """Blocks that are multiples of this waste nothing on the way to the model's grid."""
        axis = self.axes[index]
        on_grid = axis.is_fixed and self.overlap is None
        return axis.advance(axis.min_size) if on_grid else axis.output_step


def choose_layout(
    work: Workload, given_block: Triple | None, given_chunks: Sequence[Triple | None]
) -> tuple[Triple, list[Triple]]:
    """A block shape, and for each output a chunk shape that divides it."""
    target = triple(list(map(min, given_block or _default_block(work), work.shape)))
    free = [index for index, chunks in enumerate(given_chunks) if chunks is None]
    splits = _splits(target, {index: work.output_bytes[index] for index in free})
    block = []
    for i, length in enumerate(target):
        multiple = math.lcm(
            *(chunks[i] for chunks in given_chunks if chunks), *(s[i] for s in splits.values())
        )
        aligned = math.lcm(multiple, work.unit(i))
        if (
            not given_block
            and length < work.shape[i]
            and round_up(length, aligned) <= 1.25 * length
        ):
            multiple = aligned
        block.append(round_up(length, multiple))
    chunks = [
        given or triple([n // parts for n, parts in zip(block, splits[index], strict=True)])
        for index, given in enumerate(given_chunks)
    ]
    _check_size(work, triple(block))
    return triple(block), chunks


def _splits(block: Triple, voxel_bytes: dict[int, int]) -> dict[int, list[int]]:
    """Chunks per block along each axis. A heavier output cuts a lighter one's chunks further."""
    splits, parts = {}, [1, 1, 1]
    for index in sorted(voxel_bytes, key=voxel_bytes.__getitem__):
        base, cuts = list(parts), [1, 1, 1]
        total = math.prod(block) * voxel_bytes[index]
        limit = ONE_CHUNK_BYTES if total < ONE_CHUNK_BYTES else 1.3 * CHUNK_BYTES
        while total / math.prod(parts) > limit and (
            cuttable := [i for i in range(3) if block[i] >= 2 * parts[i]]
        ):
            longest = max(cuttable, key=lambda i: block[i] / parts[i])
            cuts[longest] += 1
            parts[longest] = base[longest] * cuts[longest]
        splits[index] = list(parts)
    return splits


def _default_block(work: Workload) -> Triple:
    """Grows a block along the axis that saves most context, and keeps the quickest on the way."""
    voxel_bytes = work.input_bytes + sum(work.output_bytes)
    usual_flops = USUAL_BLOCK_FLOPS["cpu" if work.on_cpu else "gpu"]
    counts = [ceil_div(n, round_up(8, work.unit(i))) for i, n in enumerate(work.shape)]

    def block_for(counts: Sequence[int]) -> list[int]:
        pairs = enumerate(zip(work.shape, counts, strict=True))
        return [min(n, round_up(ceil_div(n, count), work.unit(i))) for i, (n, count) in pairs]

    def grown(index: int) -> list[int]:
        larger, before = list(counts), block_for(counts)
        while larger[index] > 1 and block_for(larger) == before:
            larger[index] = min(larger[index] - 1, int(larger[index] / 1.1)) or 1
        return larger

    most_flops = min(
        max(
            _MOST_USUAL_BLOCKS * usual_flops, _MOST_SMALLEST_BLOCKS * work.flops(block_for(counts))
        ),
        # A job must outlast its blocks, by the same margin as the timeout.
        usual_flops * work.job_seconds / DEFAULT_TIMEOUT_SECONDS,
    )

    def is_allowed(larger: Sequence[int]) -> bool:
        old, new = block_for(counts), block_for(larger)
        voxels, share = math.prod(new), work.useful_share(old)
        if (
            voxels * voxel_bytes > _DEFAULT_BLOCK_BYTES
            or voxels * work.sum_bytes > _DEFAULT_SUM_BYTES
        ):
            return False
        saves_context = share < _POOR_USEFUL_SHARE and work.useful_share(new) > 1.005 * share
        return work.flops(new) <= max(usual_flops, most_flops if saves_context else 0)

    def burden(block: Sequence[int]) -> float:
        """The run's duration, weighted by the device time that it costs."""
        blocks, each = (
            math.prod(map(ceil_div, work.shape, block)),
            work.tiled_flops(block) + _LEAST_FLOPS,
        )
        return each * (ceil_div(blocks, work.workers) + _UNEVENNESS) * math.sqrt(each * blocks)

    def gain(larger: Sequence[int]) -> float:
        old, new = block_for(counts), block_for(larger)
        growth = math.log(math.prod(new) / math.prod(old))
        saving = math.log(work.useful_share(new) / work.useful_share(old)) / growth
        return saving + 1 / min(n for n, o in zip(new, old, strict=True) if n != o)

    path = []
    enough_voxels = max(
        _ENOUGH_BYTES / sum(work.output_bytes), CHUNK_BYTES / min(work.output_bytes)
    )
    while True:
        path.append(block := block_for(counts))
        roomy = math.prod(block) >= enough_voxels
        options = [c for c in map(grown, range(3)) if block_for(c) != block and is_allowed(c)]
        if not options or (roomy and work.useful_share(block) >= _ENOUGH_USEFUL_SHARE):
            break
        counts = max(options, key=gain)
    # Chunks of the usual size come first, unless that would leave workers without a block.
    whole_chunks = min(
        CHUNK_BYTES / 2 / max(work.output_bytes), math.prod(work.shape) / work.workers / 2
    )
    return triple(min([b for b in path if math.prod(b) >= whole_chunks] or path[-1:], key=burden))


def rereading_warnings(plan: Plan) -> Iterator[str]:
    """Name each input whose chunks are so much wider than a block that reading is repeated."""
    scales = [axis.scale for axis in plan.model.axes]
    block = [math.ceil(n / scale) for n, scale in zip(plan.block_shape, scales, strict=True)]
    voxels = math.prod(plan.shape) / math.prod(scales)
    for index, source in enumerate(plan.inputs):
        facts, key = source.facts, key_of("input", index, len(plan.inputs))
        reads = list(map(min, map(ceil_div, facts.chunk_shape, block), plan.grid().counts))
        count = math.prod(reads)
        total = count * voxels * facts.channels * np.dtype(facts.dtype).itemsize
        if count > _MOST_READS_OF_A_CHUNK and total > _NOTABLE_READ_BYTES:
            wide = " and ".join(name for name, n in zip("zyx", reads, strict=True) if n > 1)
            yield (
                f"{key} is stored in chunks of {list(facts.chunk_shape[-plan.ndim :])}, so blocks "
                f"of {list(plan.block_shape[-plan.ndim :])} read each chunk about {count} times. "
                f"If reading is slow, widen blocks.shape along {wide}, or copy the input to zarr "
                "with chunks that are smaller than a block."
            )


def _check_size(work: Workload, block: Triple) -> None:
    size = math.prod(map(min, block, work.shape)) * (work.input_bytes + sum(work.output_bytes))
    if size > _LARGEST_BLOCK_BYTES:
        raise ConfigError(
            f"A block of {list(block)} holds {format_amount(size, 'B')}; the limit is "
            f"{format_amount(_LARGEST_BLOCK_BYTES, 'B')}. Lower blocks.shape, or give chunks that "
            "divide each other."
        )
    count = math.prod(map(ceil_div, work.shape, block))
    if count > _MOST_BLOCKS:
        raise ConfigError(
            f"Blocks of {list(block)} make {count:,} blocks; the limit is {_MOST_BLOCKS:,}. "
            "Raise blocks.shape, or predict a part with roi."
        )
