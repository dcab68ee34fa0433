"""The time and the scratch space of a segmentation's merge, estimated from sample boxes."""

import math
import time
from collections.abc import Iterator

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config.quantities import format_amount, format_duration
from blockpredict.geometry.blocks import Flags
from blockpredict.tasks.segment.block_files import packed
from blockpredict.tasks.segment.block_input import read_block
from blockpredict.tasks.segment.contacts import BYTES_PER_CONTACT
from blockpredict.tasks.segment.method import method_of
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.ranges import Scratch
from blockpredict.volumes.sampling import capped
from blockpredict.volumes.sources import Sources

# A box is a hundredth of the volume, within these. Its faces leave more to merge than a block's.
_LEAST_BOX_VOXELS, _MOST_BOX_VOXELS = 2**19, 2**23
_BOXES_WITH_TISSUE, _MOST_BOXES, _MOST_SECONDS = 8, 4096, 30
_LEAST_VOXELS_BEFORE_A_RUN = 2**32  # the merge of fewer takes minutes, and is not worth the wait
# By `benchmarks.neurons.merge`.
_SECONDS_PER_BLOCK, _SECONDS_PER_FRAGMENT, _SECONDS_PER_CONTACT = 0.01, 1.2e-6, 0.5e-6
_SECONDS_PER_READING = 0.05e-6  # of one contact by one band
_BANDS_PER_FILLING = 0.4  # merging pools contacts, so fewer are left than a band has taken
_WAITING_BYTES_PER_CONTACT, _SORTED_BYTES_PER_FRAGMENT = 80, 70


def review_merge(
    plan: SegmentPlan, sources: Sources, outside: Flags, will_run: bool
) -> Iterator[str]:
    """Yield a note on what the merge will cost. A small run goes without."""
    if will_run and math.prod(plan.shape) * (1 - outside.mean()) < _LEAST_VOXELS_BEFORE_A_RUN:
        return
    if not all(volume.is_written for volume in (*sources.inputs, sources.mask) if volume):
        yield "The merge's time and scratch space are estimated once the input is written."
        return
    samples, blocks = _samples(plan, sources, outside), int(np.count_nonzero(~outside))
    if not (found := np.count_nonzero(samples[:, 0])):
        yield (
            f"The merge's time and scratch space are unknown, as none of {len(samples):,} sample "
            "box(es) has a fragment. A mask or an roi would show where the tissue is."
        )
        return
    memory, mean = Scratch.of(plan).memory, samples.mean(0)
    spread = 2 * samples.std(0) / math.sqrt(max(1, len(samples) - 1))
    least = np.maximum(mean - spread, samples.sum(0) / max(len(samples), blocks * plan.time_count))
    costs = [_cost(each * blocks, blocks, memory) for each in (mean, least, mean + spread)]
    seconds = "{} ({} to {})".format(*(format_duration(each) for each, _, _ in costs))
    sizes = (format_amount(kept * plan.time_count + more, "B") for _, kept, more in costs)
    space, each = "{} ({} to {})".format(*sizes), " for each time point" * bool(plan.time_points)
    yield (
        f"The merge takes about {seconds} on one worker{each}, within {format_amount(memory, 'B')} "
        f"(segment.memory). The run folder needs about {space}. The ranges are from the spread of "
        f"{len(samples):,} sample box(es), {found} of them with tissue."
    )


def _cost(load: NDArray[np.float64], blocks: int, memory: float) -> tuple[float, float, float]:
    """Return a time point's seconds, the bytes that it keeps, and those of its passing files."""
    fragments, contacts, stored = load.tolist()
    bands = max(1, _BANDS_PER_FILLING * contacts * BYTES_PER_CONTACT / memory)
    seconds = blocks * _SECONDS_PER_BLOCK + fragments * _SECONDS_PER_FRAGMENT
    seconds += contacts * (_SECONDS_PER_CONTACT + bands * _SECONDS_PER_READING)
    passing = max(contacts * _WAITING_BYTES_PER_CONTACT, fragments * _SORTED_BYTES_PER_FRAGMENT)
    return seconds, stored, passing * (4 * passing > memory)


def _samples(plan: SegmentPlan, sources: Sources, outside: Flags) -> NDArray[np.float64]:
    """Cut boxes from all over the mask, until enough of them have fragments.

    Return a row for each: the fragments, contacts and stored bytes of its block, were all alike.
    """
    method, blocks, rows = method_of(plan), plan.blocks(), []
    wanted, rng = np.flatnonzero(np.tile(~outside, blocks.times)), np.random.default_rng(0)
    size = blocks.roi(0).size
    voxels = min(max(len(wanted) * size // 100, _LEAST_BOX_VOXELS), _MOST_BOX_VOXELS)
    count = min(_MOST_BOXES, len(wanted) * math.ceil(size / voxels))
    # Steps of the golden ratio spread evenly, wherever the search ends.
    shares = (0.5 + np.arange(count) * (math.sqrt(5) - 1) / 2) % 1
    found, deadline, has_none = 0, time.monotonic() + _MOST_SECONDS, set()
    for index in wanted[(shares * len(wanted)).astype(int)].tolist():
        if found == _BOXES_WITH_TISSUE or time.monotonic() > deadline:
            break
        block, point = blocks.roi(index), blocks.time(index)
        shape = np.array(capped(block.shape, voxels))
        box = Roi(rng.integers(block.begin, np.array(block.end) - shape + 1), shape)
        try:
            given = read_block(plan, sources.at(plan, point), box, method.context, point)
        except Exception:  # Each library has its own errors. The block's read will report it.
            continue
        row = np.zeros(3)
        if (key := (point, given.digest().tobytes())) not in has_none:  # blank boxes are alike
            cut = method.label_block(given)
            if not (fragments := len(cut.tables["measures"])):
                has_none.add(key)
            else:
                stored = sum(len(packed(each)) for each in (cut.labels, *cut.tables.values()))
                row[:] = fragments, method.contacts_left(cut.tables), stored
                found += 1
        rows.append(row * block.size / box.size)
    return np.reshape(rows, (-1, 3))
