"""Choosing a block shape for a config that gives none.

It weighs the context that large blocks save against keeping every worker busy, within limits on a
block's bytes and arithmetic.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from blockpredict.config import DEFAULT_TIMEOUT_SECONDS
from blockpredict.geometry.blocks import Triple, ceil_div, round_up, triple
from blockpredict.tasks.predict.block_time import USUAL_BLOCK_FLOPS
from blockpredict.tasks.predict.workload import THINNEST_SLAB, Workload
from blockpredict.tasks.zarr_layout import CHUNK_BYTES

_SMALLEST_SIDE = 8
_USUAL_BLOCKS_PER_SWEEP = 4  # still minutes of work
# While less than this share of its arithmetic is useful, a block may cost more than usual:
_POOR_USEFUL_SHARE = 0.5
_MOST_USUAL_BLOCKS = 20  # an hour or two, which an interruption loses
_MOST_USUAL_BLOCKS_OF_WINDOWS = 200  # hours: every cut between blocks repeats a layer of windows
_MOST_SMALLEST_BLOCKS = 8  # for a net whose context alone costs nearly that
_LEAST_MASKED_BLOCKS = 4000  # a mask skips whole blocks and slabs, so they must follow its outline
_ENOUGH_USEFUL_SHARE = 0.93
_ENOUGH_WINDOW_SHARE = 1 / 1.22  # blended windows are computed in every block that they reach
_ENOUGH_BYTES = 64e6
_ENOUGH_REPEATED_SHARE = 0.05  # of a block's arithmetic, for decoding pieces again
_BLOCKS_PER_WORKER = 4
_THICKER_IS_WORTH = 1.05  # flat blocks make flat chunks, so they must save more than this
_last_search: dict[str, Triple] = {}


def default_block(work: Workload) -> Triple:
    """Choose a block shape. The jobs of a `for_each` often have one workload, and so one search."""
    key = repr(replace(work, pieces=[each for each in work.pieces if each.wide_axes]))
    if key not in _last_search:
        _last_search.clear()
        _last_search[key] = _search(work)
    return _last_search[key]


def _search(work: Workload) -> Triple:
    """Find the best block. A resampled output is cut into as many as suit the model's voxels."""
    if not work.regridding:
        return _best_block(work)
    computed = work.on_model_grid(work.regridding)
    block = _best_block(computed)
    rows = zip(work.regridding, work.shape, computed.shape, block, strict=True)
    return triple([b if each.copies else ceil_div(n, ceil_div(m, b)) for each, n, m, b in rows])


def _best_block(work: Workload) -> Triple:
    """Choose a block shape. For an input with wide pieces, ever flatter ones are weighed too."""
    choices = [_cheapest_block(work, work.shape)]
    while _may_gain_if_flatter(work, flattest := choices[-1][1]):
        longest = [
            round_up(ceil_div(flattest[i], 2), work.unit(i)) if i in work.narrow_axes else n
            for i, n in enumerate(work.shape)
        ]
        if all(longest[i] >= flattest[i] for i in work.narrow_axes):
            break
        choices.append(_cheapest_block(work, list(map(min, longest, work.shape))))
    return next(block for cost, block in choices if cost <= _THICKER_IS_WORTH * min(choices)[0])


def _may_gain_if_flatter(work: Workload, block: Triple) -> bool:
    """Whether a block decodes wide pieces again, or avoids that by leaving workers idle."""
    count = math.prod(map(ceil_div, work.shape, block))
    are_few = len(work.narrow_axes) < 3 and count < _BLOCKS_PER_WORKER * (work.workers - 1)
    return are_few or work.rereading_flops(block) > 0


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
        self._units = [work.unit(i) for i in range(3)]
        self._most_counts = [
            ceil_div(n, round_up(min(_SMALLEST_SIDE, longest[i]), self._units[i]))
            for i, n in enumerate(work.shape)
        ]
        self._usual_flops = USUAL_BLOCK_FLOPS[work.device]
        smallest_flops = work.flops(self._block_for(self._most_counts))
        usual_blocks = _MOST_USUAL_BLOCKS_OF_WINDOWS if work.blends else _MOST_USUAL_BLOCKS
        self._poor_share = _ENOUGH_WINDOW_SHARE if work.blends else _POOR_USEFUL_SHARE
        self._enough_share = _ENOUGH_WINDOW_SHARE if work.blends else _ENOUGH_USEFUL_SHARE
        self._most_flops = min(
            max(usual_blocks * self._usual_flops, _MOST_SMALLEST_BLOCKS * smallest_flops),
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
        rows = zip(self._work.shape, counts, self._units, strict=True)
        return triple([min(n, round_up(ceil_div(n, count), unit)) for n, count, unit in rows])

    def _grown(self, counts: Sequence[int], axis: int) -> list[int]:
        """Lower the count along one axis until the block grows, or the count is 1."""
        fewer, before = list(counts), self._block_for(counts)
        while fewer[axis] > 1 and self._block_for(fewer) == before:
            fewer[axis] = min(fewer[axis] - 1, int(fewer[axis] / 1.1)) or 1
        return fewer

    def _is_allowed(self, old: Triple, new: Triple) -> bool:
        """Whether a step stays within the limits on a block's memory and arithmetic."""
        work = self._work
        if any(n > most for n, most in zip(new, self._longest, strict=True)):
            return False
        follows_mask = work.masked and work.sweeps  # windows are skipped one by one
        may_be_large = work.streams(new) and (
            not follows_mask or math.prod(map(ceil_div, work.shape, new)) >= _LEAST_MASKED_BLOCKS
        )
        if work.is_large(new) and not (may_be_large and self._streams(new)):
            return False
        share = work.useful_share(old)
        least_gain = 1.001 if work.blends else 1.005
        if share < self._poor_share and work.useful_share(new) > least_gain * share:
            most = self._most_flops
        else:
            most = min(self._most_flops, _USUAL_BLOCKS_PER_SWEEP * self._usual_flops * may_be_large)
        return work.flops(new) <= max(self._usual_flops, most)

    def _streams(self, block: Triple) -> bool:
        """Whether a worker gets through a block with only a few slabs in memory."""
        work = self._work
        axis = work.slab_axis(block)
        thinnest = round_up(THINNEST_SLAB, work.given_sides[axis])
        return (
            axis in work.narrow_axes
            and work.most_rows(block, axis) >= thinnest
            and (work.blends or work.is_one_column(block))
        )

    def _is_enough(self, block: Triple) -> bool:
        """Whether a block holds enough output, and spends little on context and on decoding."""
        work, sizes = self._work, self._work.output_bytes
        if work.rereading_flops(block) > _ENOUGH_REPEATED_SHARE * work.flops(block):
            return False
        roomy = math.prod(block) >= max(_ENOUGH_BYTES / sum(sizes), CHUNK_BYTES / min(sizes))
        return roomy and work.useful_share(block) >= self._enough_share

    def _gain(self, old: Triple, new: Triple) -> float:
        """Score a step by the waste that it saves for its growth. Short sides get a bonus."""
        growth = math.log(math.prod(new) / math.prod(old))
        saving = math.log(self._work.efficiency(new) / self._work.efficiency(old)) / growth
        return saving + 1 / min(n for n, o in zip(new, old, strict=True) if n != o)
