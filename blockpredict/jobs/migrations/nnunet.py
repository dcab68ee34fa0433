"""nnU-Net runs that began in run folder version 2, which took the input as it was stored.

Such a run goes on only if its blocks are those that it would get now. It keeps cutting a spline's
overshoot at the limits of the dtype, so that all its blocks have one definition.
"""

from collections.abc import Iterator

import numpy as np

from blockpredict.errors import ResumeError
from blockpredict.geometry.regridding import AxisMap
from blockpredict.geometry.volume_info import maps_to_given, maps_to_model
from blockpredict.plans import Plan

_MOST_DRIFT = 1e-3  # of normalised values, between sampled statistics and exact ones


def is_released_nnunet(plan: Plan) -> bool:
    return plan.first_version < 3 and plan.model.axes[-1].spreads and plan.conditioning is None


def with_present_spacing(old: Plan, fresh: Plan) -> Plan:
    """Return `old` without the differences in spacing that are no edit of the config or input.

    Keys that were added, and that give the shape that it ran with, are none either.
    """
    if not is_released_nnunet(old):
        return old
    was, now = old.inputs[0].facts, fresh.inputs[0].facts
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
    facts = was.model_copy(update={"shape": now.shape, "voxel_size": now.voxel_size})
    config = old.config.model_copy(update={"model": old.config.model.model_copy(update=after)})
    inputs = (old.inputs[0].model_copy(update={"facts": facts}),)
    return old.model_copy(update={"config": config, "inputs": inputs})


def why_redefined(old: Plan, measured: Plan) -> str | None:
    """Say what the run's blocks lack, given its plan with the input measured as it is now."""
    causes = (c for n in range(old.time_count) for c in _causes(old.at(n), measured.at(n)))
    return next(causes, None)


def continued(old: Plan, plan: Plan, measured: Plan) -> Plan:
    """Return `plan` with what spares the next resume the measuring, or refuse to go on."""
    if cause := why_redefined(old, measured):
        raise ResumeError(
            f"The run in {plan.config.run_folder} was begun by an earlier release, which did not "
            f"{cause} as nnU-Net does. Its blocks would differ from new ones. Start again with "
            "--overwrite, or finish it with that release."
        )
    found = [measured.at(point).conditioning for point in range(plan.time_count)]
    kept = [how and how.model_copy(update={"extremes": ()}) for how in found]
    points = tuple(
        point.model_copy(update={"conditioning": how})
        for point, how in zip(plan.time_points, kept, strict=False)
    )
    return plan.model_copy(update={"conditioning": kept[0], "time_points": points})


def _causes(old: Plan, new: Plan) -> Iterator[str]:
    was, now, how = old.inputs[0], new.inputs[0], new.conditioning
    if how and how.turns:
        yield "turn the input to RAS"
    if new.frame:
        yield "crop the input's border of zeros"
    if how and how.holes:
        yield "count the input's enclosed zeros as inside"
    if was.facts.shape != now.facts.shape:
        yield "take the input's spacing from its spacing file, or in the units of the net's reader"
    for maps in (maps_to_model, maps_to_given):
        for before, after in zip(maps(was.facts), maps(now.facts), strict=True):
            if not after.copies and (before.order != after.order or _breaks_ties_anew(after)):
                yield "resample the input with the same splines and sections"
    scales, shifts = (
        np.array([getattr(source.normalization, name) for source in (was, now)])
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
