"""nnU-Net runs that began in run folder version 2, which took the input as it was stored.

Such a run goes on only if its blocks are those that it would get now. It keeps cutting a spline's
overshoot at the limits of the dtype, so that all its blocks have one definition.
"""

from collections.abc import Iterator

import numpy as np

from blockpredict.geometry.regridding import AxisMap
from blockpredict.geometry.volume_info import maps_to_given, maps_to_model
from blockpredict.jobs.migrations.rulings import Ruling
from blockpredict.plans import Plan
from blockpredict.tasks.predict.inference import inference_of
from blockpredict.tasks.predict.plan import PredictPlan

_MOST_DRIFT = 1e-3  # of normalised values, between sampled statistics and exact ones


def is_unmeasured_nnunet(old: PredictPlan) -> bool:
    """Whether an old run is an nnU-Net's that has not yet been found fit to go on."""
    return old.model.axes[-1].spreads and old.conditioning is None


def with_present_spacing(old: PredictPlan, fresh: Plan) -> PredictPlan:
    """Return `old` without the differences in spacing that are no edit of the config or input.

    Keys that were added, and that give the shape that it ran with, are none either.
    """
    was, now = old.inputs[0].info, fresh.inputs[0].info
    before, after = (
        p.config.model.model_dump(include={"voxel_size", "units"}) for p in (old, fresh)
    )
    # Corrections give an input that was not resampled the voxel size that is fed now.
    is_placed = was.as_given.voxel_size == now.as_given.voxel_size or (
        was.voxel_size == now.voxel_size
        and old.config.input[0].voxel_size == fresh.config.input[0].voxel_size
    )
    if not is_placed or was.as_given.shape != now.as_given.shape:
        return old
    if before != after and (any(before.values()) or was.shape != now.shape):
        return old
    info = was.model_copy(update={"shape": now.shape, "voxel_size": now.voxel_size})
    config = old.config.model_copy(update={"model": old.config.model.model_copy(update=after)})
    inputs = (old.inputs[0].model_copy(update={"info": info}),)
    return old.model_copy(update={"config": config, "inputs": inputs})


def with_spacing_of(old: PredictPlan, resumed: Plan) -> Plan:
    """Return the plan for resuming with the input as the run fed it, for a later `ruling`."""
    new = resumed.inputs[0]
    info = old.inputs[0].info.model_copy(update={"location": new.info.location})
    return resumed.model_copy(update={"inputs": (new.model_copy(update={"info": info}),)})


def ruling(old: PredictPlan, plan: Plan, measured: Plan) -> Ruling:
    """Judge a run that has blocks to do, given its plan with the input measured as it is now."""
    assert isinstance(plan, PredictPlan)
    assert isinstance(measured, PredictPlan)
    for time in range(old.time_count):
        for cause in _causes(old, measured, time):
            return Ruling(
                plan,
                f"The run in {plan.config.run_folder} was begun by an earlier release, which did "
                f"not {cause} as nnU-Net does. Its blocks would differ from new ones. Start again "
                "with --overwrite, or finish it with that release.",
            )
    info = measured.inputs[0].info.placed_as(old.inputs[0].info)
    plan = plan.model_copy(update={"inputs": (plan.inputs[0].model_copy(update={"info": info}),)})
    if plan.conditioning:  # it has new statistics, and all blocks are made again
        return Ruling(plan)
    found = [inference_of(measured, time).conditioning for time in range(plan.time_count)]
    kept = [how and how.model_copy(update={"extremes": ()}) for how in found]
    points = tuple(
        point.model_copy(update={"conditioning": how})
        for point, how in zip(plan.time_points, kept, strict=False)
    )
    return Ruling(plan.model_copy(update={"conditioning": kept[0], "time_points": points}))


def _causes(old: PredictPlan, measured: PredictPlan, time: int) -> Iterator[str]:
    was, now, new = old.inputs[0], measured.inputs[0], inference_of(measured, time)
    how = new.conditioning
    if how and how.turns:
        yield "turn the input to RAS"
    if new.frame:
        yield "crop the input's border of zeros"
    if how and how.holes:
        yield "count the input's enclosed zeros as inside"
    if was.info.shape != now.info.shape:
        yield "take the input's spacing from its spacing file, or in the units of the net's reader"
    for maps in (maps_to_model, maps_to_given):
        for before, after in zip(maps(was.info), maps(now.info), strict=True):
            if not after.copies and (before.order != after.order or _breaks_ties_anew(after)):
                yield "resample the input with the same splines and sections"
    scales, shifts = (
        np.array([getattr(plan.normalizations(time)[0], name) for plan in (old, measured)])
        for name in ("scale", "shift")
    )
    factors = scales[0] / scales[1]
    if np.abs([factors - 1, shifts[0] - shifts[1] * factors]).max() > _MOST_DRIFT:
        yield "take its statistics from every voxel"


def _breaks_ties_anew(each: AxisMap) -> bool:
    """Whether rounding picks another nearest section than exact arithmetic does."""
    if each.order != 0:
        return False
    count = int(each.length / each.ratio)
    exact = [int((2 * index + 1) * each.ratio / 2) for index in range(count)]
    return bool(each.taps(0, count, False)[0][0].tolist() != exact)
