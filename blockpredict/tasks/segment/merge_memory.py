"""How much memory a segmentation's merge will need, estimated from sample blocks."""

import math

import psutil
from funlib.geometry import Roi

from blockpredict.config.quantities import format_amount, parse_memory
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.volumes.sampling import capped
from blockpredict.volumes.sources import Sources

# By `benchmarks.limits --only merge`. Contacts are gone by the time that pieces are numbered.
_BYTES_PER_PIECE, _BYTES_PER_CONTACT = 530, 150
_MOST_BYTES_PER_VOXEL = max(_BYTES_PER_PIECE, 3 * _BYTES_PER_CONTACT)
_SAMPLES, _SAMPLE_VOXELS = 8, 2**19  # the faces of a small box cut many more pieces


def check_merge_memory(plan: Plan, sources: Sources, masked: Flags, always: bool) -> list[str]:
    """Refuse a merge that would not fit. Return a note with the estimate, if one was made.

    Unless `always`, a volume too small for any merge to outgrow the memory is not sampled.
    """
    workers, voxels = plan.config.workers, math.prod(plan.shape) * (1 - masked.mean())
    limit = psutil.virtual_memory().total if workers.launcher == "local" else math.inf
    if workers.on_cluster and workers.memory:
        limit = parse_memory(workers.memory) * 2**20
    if not all(volume.is_written for volume in (*sources.inputs, sources.mask) if volume):
        return ["The merge's memory is estimated once the input is written."]
    if not always and voxels * _MOST_BYTES_PER_VOXEL <= limit < math.inf:
        return []
    needed = voxels * _bytes_per_voxel(plan, sources, masked)
    estimate = f"The merge needs about {format_amount(needed, 'B')} of memory on one worker"
    if needed > limit:
        assert plan.config.segment
        fewer = ", or raise segment.smooth" * (plan.config.segment.method == "agglomerate")
        more = "Raise workers.memory" if workers.on_cluster else "Use a larger machine"
        raise ConfigError(
            f"{estimate}, which has {format_amount(limit, 'B')}. {more}, "
            f"or segment a smaller roi{fewer}."
        )
    return [
        estimate + (": set workers.memory." if workers.on_cluster and not workers.memory else ".")
    ]


def _bytes_per_voxel(plan: Plan, sources: Sources, masked: Flags) -> float:
    from blockpredict.tasks.segment.methods import Method  # scipy is slow to import
    from blockpredict.tasks.segment.processors import read_block

    method, grid, wanted = Method(plan), plan.grid(), (~masked).nonzero()[0]
    total = voxels = 0
    for index in wanted[
        len(wanted) // (2 * _SAMPLES) :: math.ceil(len(wanted) / _SAMPLES)
    ].tolist():
        block = grid.roi(index)
        box = Roi(block.begin, capped(block.shape, _SAMPLE_VOXELS))
        box += (block.shape - box.shape) // 2
        try:
            given = read_block(plan, sources, box, method.with_context(box, plan.piece_context))
        except Exception:  # Each library has its own errors. The block's read will report it.
            continue
        tables = method.first_pieces(given).tables
        total += max(
            len(tables["measures"]) * _BYTES_PER_PIECE,
            len(tables.get("contacts", ())) * _BYTES_PER_CONTACT,
        )
        voxels += box.size
    return total / max(voxels, 1)
