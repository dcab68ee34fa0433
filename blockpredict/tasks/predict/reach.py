"""What a prediction's output voxels depend on, for the steps before it in a chain."""

import math

from funlib.geometry import Coordinate, Roi

from blockpredict.geometry.blocks import triple
from blockpredict.geometry.planes import Planes
from blockpredict.geometry.regridding import source_of
from blockpredict.tasks import region
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.task import Reach


def needed_input(plan: PredictPlan, roi: Roi) -> Roi:
    """See `Task.needed_input`."""
    first, axes, planes = plan.inputs[0].info, plan.model.axes, _planes(plan)
    computed = source_of(plan.regridding, roi) if plan.regridding else roi
    under = region.under_output(triple(computed.begin), triple(computed.shape), axes, first)
    # A fixed tile's result depends on all of it, and the last one is moved to end with the volume.
    more = Coordinate(
        max(2 * axis.min_size * axis.is_fixed for axis in planes.geometries(i)) for i in range(3)
    )
    more = Coordinate(max(more[i], _sample_side(plan, planes, i)) for i in range(3))
    return region.with_context(under, axes, first, planes).grow(more, more)


def reach_of(plan: PredictPlan, has_statistics: bool) -> Reach:
    """`has_statistics` says that the model's own preprocessing measures its inputs."""
    planes, overlap = _planes(plan), plan.config.model.overlap
    periods = [math.lcm(*(axis.period(overlap) for axis in planes.geometries(i))) for i in range(3)]
    return Reach(
        context=triple([_context(plan, planes, index) for index in range(3)]),
        period=triple(periods),
        # Where spread tiles lie depends on the input's whole length.
        is_global=has_statistics or plan.model.axes[-1].spreads,
    )


def _context(plan: PredictPlan, planes: Planes, index: int) -> int:
    model, contexts = plan.model, []
    offsets = [abs(offset[index]) for each in model.neighborhoods for offset in each]
    # In the model's output voxels: a mirrored affinity is stored at its other end.
    further = max(offsets, default=0) * planes.mirroring.of_volume
    if plan.regridding and not plan.regridding[index].copies:
        further += 1 + math.ceil(plan.regridding[index].reach)
    for order, axis in zip(planes.orders, planes.geometries(index), strict=True):
        if axis.is_fixed:
            own = axis.min_size - 1
        elif model.inexact and order.index(index) >= 3 - model.ndim:  # all of a tile, of any size
            own = plan.inputs[0].info.shape[index]
        else:  # with pooling, a voxel depends on its whole cell
            own = max(axis.context) + axis.step - 1
        contexts.append(own + math.ceil((further + (axis.scale != 1)) / axis.scale))
    return max(*contexts, _sample_side(plan, planes, index))


def _sample_side(plan: PredictPlan, planes: Planes, index: int) -> int:
    """Return how far a sample tile may reach beyond the ROI or the mask, along one axis."""
    shape = plan.model.sample_shape
    if not (shape and plan.config.model.is_calibrated):
        return 0
    side = max(shape[order.index(index)] for order in planes.orders)
    return side if side > 1 or plan.regridding else 0


def _planes(plan: PredictPlan) -> Planes:
    return plan.model.planes(plan.config.model, plan.inputs[0].info.shape)
