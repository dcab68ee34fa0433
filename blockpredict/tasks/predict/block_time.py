"""How much arithmetic a block is expected to need, and how long a worker may hold one."""

from collections.abc import Sequence

from funlib.geometry import Roi

from blockpredict.config import BlocksConfig
from blockpredict.geometry.receptive_field import AxisGeometry, AxisTiler
from blockpredict.geometry.tiling import Tiling, cheapest_tiling, modest_tiling
from blockpredict.machine.devices import most_tile_voxels, planned_device
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan

# A few minutes of work for a slow device of each kind, well inside the shortest default timeout.
USUAL_BLOCK_FLOPS = {"cpu": 2e13, "gpu": 5e14}
# The memory for tiles on a small and on a large device.
TILE_BYTES = {"cpu": (4e9, 12e9), "gpu": (18e9, 62e9)}
# A worker that falls back from a sweep to tiles still has this share of the usual time.
_FALLBACK_MARGIN = 0.5
_SAMPLE_PASSES = 32  # of each member, where its tiles are large enough to matter
_ANY_SIZE = 2**40
_LONGEST_SWEEP = 2**14  # this much stands for a longer one, which would take long to plan
_MOST_WINDOWS = 64  # end to end; the same for blended windows


def swept_axes(axes: Sequence[AxisGeometry]) -> list[AxisGeometry]:
    """Return a model's axes without their largest size: a sweep runs layers, not the model."""
    return [axis.model_copy(update={"max_size": _ANY_SIZE}) for axis in axes]


def planned_passes(plan: PredictPlan, memory: float, sweeps: bool) -> tuple[Roi, Tiling]:
    """Return a typical region that is computed in one go, and the passes that cover it.

    A sweep covers a block with columns. Tiles cover a slab, so each slab has its own context,
    unless they are windows whose sums are carried through the block.
    """
    inference = inference_of(plan).on_model_grid
    grid, cost, tilers = inference.blocks, inference.model.cost, inference.tilers()
    # A block in the middle has context on every side.
    corner = [(count - 1) // 2 * n for count, n in zip(grid.counts, grid.block_shape, strict=True)]
    region = Roi(corner, grid.roi(0).shape) + inference.roi.begin
    if sweeps:
        cost = cost.swept(inference.slab_axis, inference.model.axes[inference.slab_axis].step)
        part = list(region.shape)
        part[inference.slab_axis] = min(part[inference.slab_axis], _LONGEST_SWEEP)
        region = Roi(region.offset, part)
        lengths = zip(swept_axes(inference.model.axes), inference.input_shape, strict=True)
        tilers = [AxisTiler(axis, length) for axis, length in lengths]
    elif inference.carries_sums and (axis := inference.model.axes[inference.slab_axis]).is_fixed:
        part = list(region.shape)
        part[inference.slab_axis] = min(part[inference.slab_axis], _MOST_WINDOWS * axis.min_size)
        region = Roi(region.offset, part)
    else:
        slabs = inference.slabs(region)
        region = slabs[(len(slabs) - 1) // 2]
    modest = not sweeps and planned_device(inference.workers) == "cpu"
    limit = most_tile_voxels(cost, inference.settings.precision, memory)
    choose = modest_tiling if modest else cheapest_tiling
    return region, choose(tilers, cost, region, limit)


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
