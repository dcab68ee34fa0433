"""How much memory a segmentation's merge will need, estimated from sample blocks."""

import math
from collections.abc import Iterator

import numpy as np
import psutil
from funlib.geometry import Roi

from blockpredict.config.quantities import format_amount, parse_memory
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Flags
from blockpredict.machine.devices import worker_count
from blockpredict.tasks.segment.block_input import read_block
from blockpredict.tasks.segment.method import method_of
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.volumes.sampling import capped
from blockpredict.volumes.sources import Sources

# By `benchmarks.limits --only merge`. The graph is gone by the time that objects are numbered.
_BYTES_PER_FRAGMENT, _BYTES_PER_EDGE = 530, 150
_MOST_BYTES_PER_VOXEL = max(_BYTES_PER_FRAGMENT, 3 * _BYTES_PER_EDGE)
_SAMPLES, _SAMPLE_VOXELS = 8, 2**19  # the faces of a small box cut many more fragments


def review_merge_memory(
    plan: SegmentPlan, sources: Sources, outside: Flags, will_run: bool
) -> Iterator[str]:
    """Refuse a merge that would not fit. Yield a note with the estimate, if one was made.

    Before a run, a volume too small for any merge to outgrow the memory is not sampled.
    """
    workers, voxels = plan.config.workers, math.prod(plan.shape) * (1 - outside.mean())
    # The workers of one machine may each merge a time point at once.
    sharers = min(worker_count(workers), plan.time_count) if workers.on_this_host else 1
    limit = psutil.virtual_memory().total / sharers if workers.on_this_host else math.inf
    if workers.on_cluster and workers.memory:
        limit = parse_memory(workers.memory) * 2**20
    if not all(volume.is_written for volume in (*sources.inputs, sources.mask) if volume):
        yield "The merge's memory is estimated once the input is written."
        return
    if will_run and voxels * _MOST_BYTES_PER_VOXEL <= limit < math.inf:
        return
    needed = voxels * _bytes_per_voxel(plan, sources, outside)
    estimate = f"The merge needs about {format_amount(needed, 'B')} of memory on one worker"
    if needed > limit:
        more = "Lower workers.count" if sharers > 1 else "Use a larger machine"
        advice = ["Raise workers.memory" if workers.on_cluster else more, "segment a smaller roi"]
        advice += filter(None, [method_of(plan).fewer_fragments])
        raise ConfigError(
            f"{estimate}, which has {format_amount(limit, 'B')}. {', or '.join(advice)}."
        )
    yield estimate + (": set workers.memory." if workers.on_cluster and not workers.memory else ".")


def _bytes_per_voxel(plan: SegmentPlan, sources: Sources, outside: Flags) -> float:
    method, blocks = method_of(plan), plan.blocks()
    wanted = np.flatnonzero(np.tile(~outside, blocks.times))
    total = voxels = 0
    for index in wanted[
        len(wanted) // (2 * _SAMPLES) :: math.ceil(len(wanted) / _SAMPLES)
    ].tolist():
        block, time = blocks.roi(index), blocks.time(index)
        box = Roi(block.begin, capped(block.shape, _SAMPLE_VOXELS))
        box += (block.shape - box.shape) // 2
        try:
            given = read_block(plan, sources.at(plan, time), box, method.context, time)
        except Exception:  # Each library has its own errors. The block's read will report it.
            continue
        tables = method.label_block(given).tables
        total += max(
            len(tables["measures"]) * _BYTES_PER_FRAGMENT,
            len(tables.get("contacts", ())) * _BYTES_PER_EDGE,
        )
        voxels += box.size
    return total / max(voxels, 1)
