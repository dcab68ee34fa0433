"""How much arithmetic a block is expected to need, and how long a worker may hold one."""

from funlib.geometry import Roi

from blockpredict.config import BlocksConfig
from blockpredict.geometry.tiling import Tiling, cheapest_tiling, modest_tiling
from blockpredict.machine.devices import most_tile_voxels, planned_device
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.sweep_cost import planned_columns

# A few minutes of work for a slow device of each kind, well inside the shortest default timeout.
USUAL_BLOCK_FLOPS = {"cpu": 2e13, "gpu": 5e14}
# The memory for tiles on a small and on a large device.
TILE_BYTES = {"cpu": (4e9, 12e9), "gpu": (18e9, 62e9)}
# A worker that falls back from a sweep to tiles still has this share of the usual time.
_FALLBACK_MARGIN = 0.5
_SAMPLE_PASSES = 32  # of each member, where its tiles are large enough to matter
_MOST_WINDOWS = 64  # end to end. So many stand for more, which would take long to plan.


def planned_passes(plan: PredictPlan, memory: float, sweeps: bool) -> tuple[Roi, Tiling]:
    """Return a typical region that is computed in one go, and the passes that cover it.

    A sweep covers a block with columns. Tiles cover a slab, so each slab has its own context,
    unless they are windows whose sums are carried through the block. As in a worker, tiles take
    over where columns would cost more.
    """
    whole = inference_of(plan)
    inference, on_cpu = whole.on_model_grid, planned_device(whole.workers) == "cpu"
    grid, cost, tilers = inference.blocks, inference.model.cost, inference.tilers()
    limit = most_tile_voxels(cost, inference.settings.precision, memory)
    # A block in the middle has context on every side.
    corner = [(count - 1) // 2 * n for count, n in zip(grid.counts, grid.block_shape, strict=True)]
    region = block = Roi(corner, grid.roi(0).shape) + inference.roi.begin
    if inference.carries_sums and (axis := inference.model.axes[inference.slab_axis]).is_fixed:
        part = list(region.shape)
        part[inference.slab_axis] = min(part[inference.slab_axis], _MOST_WINDOWS * axis.min_size)
        region = Roi(region.offset, part)
    else:
        slabs = inference.slabs(region)
        region = slabs[(len(slabs) - 1) // 2]
    if sweeps and inference.model.outline:
        by_slab = whole.regridding or whole.planes.averages
        own, swept = (inference.transposed((0, 1, 2)), region) if by_slab else (inference, block)
        if columns := planned_columns(own, swept, limit, on_cpu):
            tiles = cheapest_tiling(tilers, cost, region, limit)
            if len(columns.tiles) == 1 or columns.flops / swept.size <= tiles.flops / region.size:
                return swept, columns
    return region, (modest_tiling if on_cpu else cheapest_tiling)(tilers, cost, region, limit)


def calibration_timeout_seconds(plan: PredictPlan) -> float:
    """Return how long a worker may calibrate. `blocks.timeout` is chosen for far less work."""
    model, device = plan.model, "cpu" if planned_device(plan.config.workers) == "cpu" else "gpu"
    assert model.sample_shape
    flops = model.cost.flops(model.sample_shape) * model.members * _SAMPLE_PASSES
    usual = BlocksConfig().timeout_seconds * max(1, float(flops / USUAL_BLOCK_FLOPS[device]))
    return max(usual, plan.config.blocks.timeout_seconds)


def block_timeout_seconds(plan: PredictPlan) -> float:
    """Return `blocks.timeout` if it is given. The default grows with a block's arithmetic."""
    blocks = plan.config.blocks
    if blocks.timeout:
        return blocks.timeout_seconds
    device = "cpu" if planned_device(plan.config.workers) == "cpu" else "gpu"
    inference = inference_of(plan).on_model_grid

    def usual_blocks(sweeps: bool) -> float:
        region, passes = planned_passes(plan, min(TILE_BYTES[device]), sweeps)
        repeats = inference.model.members * inference.planes.passes
        flops = passes.flops * repeats * inference.blocks.roi(0).size / region.size
        return float(flops / USUAL_BLOCK_FLOPS[device])

    on_tiles = usual_blocks(sweeps=False)
    if inference.sweeps:
        return blocks.timeout_seconds * max(1, usual_blocks(True), _FALLBACK_MARGIN * on_tiles)
    return blocks.timeout_seconds * max(1, on_tiles)
