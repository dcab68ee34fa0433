"""Choosing the shapes of blocks and chunks."""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from funlib.geometry import Roi

from blockpredict.config import DEFAULT_TIMEOUT_SECONDS, key_of
from blockpredict.config.quantities import format_amount
from blockpredict.errors import ConfigError
from blockpredict.machine.devices import most_tile_voxels, worker_count
from blockpredict.plans.cost import Cost
from blockpredict.plans.geometry import AxisGeometry, AxisTiler, Triple, ceil_div, round_up, triple
from blockpredict.plans.plan import Plan
from blockpredict.plans.tiling import cheapest_tiling
from blockpredict.plans.wide_pieces import WidePieces
from blockpredict.stages.block_time import TILE_BYTES, USUAL_BLOCK_FLOPS

CHUNK_BYTES = 5e6
ONE_CHUNK_BYTES = 8e6
# A worker holds about three blocks, with their input.
_DEFAULT_BLOCK_BYTES = 1e9
# Blending holds one block's sums, on the device and beside its tiles.
_DEFAULT_SUM_BYTES = 4e9
_LARGEST_BLOCK_BYTES = 64e9
_MOST_BLOCKS = 10**8
_SMALLEST_SIDE = 8  # of a default block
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
# What a device computes while its worker decodes one byte.
_FLOPS_PER_DECODED_BYTE = {"cpu": 300, "gpu": 2e4}
_ENOUGH_REPEATED_SHARE = 0.05  # of a block's arithmetic, for decoding pieces again
_THICKER_IS_WORTH = 1.05  # flat blocks make flat chunks, so they must save more than this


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
    pieces: Sequence[WidePieces]  # of each input

    @property
    def device(self) -> str:
        return "cpu" if self.on_cpu else "gpu"

    @property
    def narrow_axes(self) -> list[int]:
        """The axes along which no input has wide pieces."""
        return [i for i in range(3) if not any(i in p.wide_axes for p in self.pieces)]

    def rereading_flops(self, block: Sequence[int]) -> float:
        """Return a block's share of repeated decoding, as the FLOPs that take as long."""
        repeated = sum(pieces.repeated_bytes(block, self.workers) for pieces in self.pieces)
        return repeated * _FLOPS_PER_DECODED_BYTE[self.device]

    def flops(self, block: Sequence[int]) -> float:
        """Return the FLOPs of a block inside the volume, if it fits the device in one tile."""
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
        """Return a block's FLOPs when it is tiled: the mean for a small and a large device."""
        if any(axis.is_fixed for axis in self.axes):
            return self.flops(block)
        tilers = [AxisTiler(axis, 2**40) for axis in self.axes]
        part = [min(length, _LONGEST_TILED) for length in block]
        roi = Roi([2**20 * axis.output_step for axis in self.axes], part)
        memories = TILE_BYTES[self.device]
        limits = [most_tile_voxels(self.cost, self.precision, memory) for memory in memories]
        flops = statistics.fmean(cheapest_tiling(tilers, self.cost, roi, n).flops for n in limits)
        return flops * (math.prod(block) / math.prod(part))

    def useful_share(self, block: Sequence[int]) -> float:
        """Return the share of a block's FLOPs that is not spent on context."""
        scale = math.prod(axis.scale for axis in self.axes)
        return self.cost.flops_per_voxel * math.prod(block) / float(scale) / self.flops(block)

    def efficiency(self, block: Sequence[int]) -> float:
        """Return the share of a block's time that goes neither to context nor to rereading."""
        return self.useful_share(block) / (1 + self.rereading_flops(block) / self.flops(block))

    def run_cost(self, block: Sequence[int], flops: float) -> float:
        """Score blocks of so many FLOPs by the run's duration, weighted by its device time."""
        blocks = math.prod(map(ceil_div, self.shape, block))
        each = flops + self.rereading_flops(block) + _LEAST_FLOPS
        return each * (ceil_div(blocks, self.workers) + _UNEVENNESS) * math.sqrt(each * blocks)

    def unit(self, index: int) -> int:
        """Return the step of the model's grid on an axis. Multiples of it waste no arithmetic."""
        axis = self.axes[index]
        on_grid = axis.is_fixed and self.overlap is None
        return axis.advance(axis.min_size) if on_grid else axis.output_step


def choose_layout(
    work: Workload, given_block: Triple | None, given_chunks: Sequence[Triple | None]
) -> tuple[Triple, list[Triple]]:
    """Return a block shape, and for each output a chunk shape that divides it."""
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
    """Return each output's number of chunks per block, along each axis.

    An output with more bytes per voxel cuts a lighter one's chunks further.
    """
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
    """Choose a block shape. For an input with wide pieces, ever flatter ones are weighed too."""
    choices = [_cheapest_block(work, work.shape)]
    while work.rereading_flops(flattest := choices[-1][1]) > 0:
        longest = [
            round_up(ceil_div(flattest[i], 2), work.unit(i)) if i in work.narrow_axes else n
            for i, n in enumerate(work.shape)
        ]
        if all(longest[i] >= flattest[i] for i in work.narrow_axes):
            break
        choices.append(_cheapest_block(work, list(map(min, longest, work.shape))))
    return next(block for cost, block in choices if cost <= _THICKER_IS_WORTH * min(choices)[0])


def _cheapest_block(work: Workload, longest: Sequence[int]) -> tuple[float, Triple]:
    """Return the least cost of the shapes on the way from small to `longest`, and its shape."""
    candidates = list(_BlockGrowth(work, longest).shapes())
    # Chunks of the usual size come first, unless that would leave workers without a block.
    least_voxels = min(
        CHUNK_BYTES / 2 / max(work.output_bytes), math.prod(work.shape) / work.workers / 2
    )
    large_enough = [block for block in candidates if math.prod(block) >= least_voxels]
    # Tiling takes long, so it is skipped for a shape that costs too much even as one tile.
    bounds = sorted((work.run_cost(b, work.flops(b)), b) for b in large_enough or candidates[-1:])
    best = math.inf, candidates[-1]
    for bound, block in bounds:
        if bound < best[0]:
            best = min(best, (work.run_cost(block, work.tiled_flops(block)), block))
    return best


class _BlockGrowth:
    """Grows a block step by step, each time along the axis that saves most context.

    A step lowers the number of blocks along one axis, so the blocks stay nearly equal.
    """

    def __init__(self, work: Workload, longest: Sequence[int]) -> None:
        self._work, self._longest = work, longest
        self._most_counts = [
            ceil_div(n, round_up(min(_SMALLEST_SIDE, longest[i]), work.unit(i)))
            for i, n in enumerate(work.shape)
        ]
        self._usual_flops = USUAL_BLOCK_FLOPS[work.device]
        smallest_flops = work.flops(self._block_for(self._most_counts))
        self._most_flops = min(
            max(_MOST_USUAL_BLOCKS * self._usual_flops, _MOST_SMALLEST_BLOCKS * smallest_flops),
            # A cluster job must outlast its blocks, by the same margin as the timeout.
            self._usual_flops * work.job_seconds / DEFAULT_TIMEOUT_SECONDS,
        )

    def shapes(self) -> Iterator[Triple]:
        """Yield ever larger block shapes, until one is large enough or no larger one is allowed."""
        counts = self._most_counts
        while True:
            yield (block := self._block_for(counts))
            steps = {self._block_for(c): c for c in (self._grown(counts, i) for i in range(3))}
            allowed = [new for new in steps if new != block and self._is_allowed(block, new)]
            if not allowed or self._is_enough(block):
                return
            counts = steps[max(allowed, key=functools.partial(self._gain, block))]

    def _block_for(self, counts: Sequence[int]) -> Triple:
        """Return the block shape that covers the output in so many blocks along each axis."""
        work = self._work
        pairs = enumerate(zip(work.shape, counts, strict=True))
        return triple([min(n, round_up(ceil_div(n, c), work.unit(i))) for i, (n, c) in pairs])

    def _grown(self, counts: Sequence[int], axis: int) -> list[int]:
        """Lower the count along one axis until the block grows, or the count is 1."""
        fewer, before = list(counts), self._block_for(counts)
        while fewer[axis] > 1 and self._block_for(fewer) == before:
            fewer[axis] = min(fewer[axis] - 1, int(fewer[axis] / 1.1)) or 1
        return fewer

    def _is_allowed(self, old: Triple, new: Triple) -> bool:
        """Whether a step stays within the limits on a block's memory and arithmetic."""
        work, voxels = self._work, math.prod(new)
        if (
            any(n > most for n, most in zip(new, self._longest, strict=True))
            or voxels * (work.input_bytes + sum(work.output_bytes)) > _DEFAULT_BLOCK_BYTES
            or voxels * work.sum_bytes > _DEFAULT_SUM_BYTES
        ):
            return False
        share = work.useful_share(old)
        saves_context = share < _POOR_USEFUL_SHARE and work.useful_share(new) > 1.005 * share
        return work.flops(new) <= max(self._usual_flops, self._most_flops if saves_context else 0)

    def _is_enough(self, block: Triple) -> bool:
        """Whether a block holds enough output, and spends little on context and on decoding."""
        work, sizes = self._work, self._work.output_bytes
        if work.rereading_flops(block) > _ENOUGH_REPEATED_SHARE * work.flops(block):
            return False
        roomy = math.prod(block) >= max(_ENOUGH_BYTES / sum(sizes), CHUNK_BYTES / min(sizes))
        return roomy and work.useful_share(block) >= _ENOUGH_USEFUL_SHARE

    def _gain(self, old: Triple, new: Triple) -> float:
        """Score a step by the waste that it saves for its growth. Short sides get a bonus."""
        growth = math.log(math.prod(new) / math.prod(old))
        saving = math.log(self._work.efficiency(new) / self._work.efficiency(old)) / growth
        return saving + 1 / min(n for n, o in zip(new, old, strict=True) if n != o)


def rereading_warnings(plan: Plan) -> Iterator[str]:
    """Name each input whose chunks are so much wider than a block that reading is repeated."""
    voxels = math.prod(plan.shape) / math.prod(axis.scale for axis in plan.model.axes)
    for index, source in enumerate(plan.inputs):
        facts, key = source.facts, key_of("input", index, len(plan.inputs))
        pieces = WidePieces(facts, plan.model.axes, plan.shape)
        reads = pieces.sharers(plan.block_shape)
        count = round(pieces.decodes(plan.block_shape, worker_count(plan.config.workers)))
        total = count * voxels * pieces.voxel_bytes
        if count > _MOST_READS_OF_A_CHUNK and total > _NOTABLE_READ_BYTES:
            wide = " and ".join(name for name, n in zip("zyx", reads, strict=True) if n > 1)
            yield (
                f"{key} is stored in chunks of {list(facts.chunk_shape[-plan.ndim :])}, so blocks "
                f"of {list(plan.block_shape[-plan.ndim :])} read each chunk about {count} times. "
                f"If reading is slow, widen blocks.shape along {wide}, or copy the input to zarr "
                "with chunks that are smaller than a block."
            )


def _check_size(work: Workload, block: Triple) -> None:
    """Refuse blocks that are too large for a worker, or too many to keep track of."""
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
