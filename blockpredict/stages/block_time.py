"""How much arithmetic a block is expected to need, and how long a worker may hold one."""

from funlib.geometry import Roi

from blockpredict.machine.devices import most_tile_voxels, planned_device
from blockpredict.plans.plan import Plan
from blockpredict.plans.tiling import cheapest_tiling

# A few minutes of work for a slow device of each kind, well inside the shortest default timeout.
USUAL_BLOCK_FLOPS = {"cpu": 2e13, "gpu": 5e14}
# The memory for tiles on a small and on a large device.
TILE_BYTES = {"cpu": (4e9, 12e9), "gpu": (18e9, 62e9)}


def block_timeout_seconds(plan: Plan) -> float:
    """Return `blocks.timeout` if it is given. The default grows with a block's arithmetic."""
    config, cost, grid = plan.config, plan.model.cost, plan.grid()
    if config.blocks.timeout:
        return config.blocks.timeout_seconds
    device = "cpu" if planned_device(config.workers) == "cpu" else "gpu"
    limit = most_tile_voxels(cost, config.model.precision, min(TILE_BYTES[device]))
    # A block in the middle has context on every side.
    corner = [(count - 1) // 2 * n for count, n in zip(grid.counts, grid.block_shape, strict=True)]
    block = Roi(corner, grid.roi(0).shape) + plan.corner
    slabs = plan.slabs(block)  # on tiles, each slab has its own context
    slab = slabs[(len(slabs) - 1) // 2]
    flops = cheapest_tiling(plan.tilers(), cost, slab, limit).flops * len(slabs)
    flops *= plan.model.members
    return config.blocks.timeout_seconds * max(1, flops / USUAL_BLOCK_FLOPS[device])
