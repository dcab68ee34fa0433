"""Adding the result of a pass over an nnU-Net's input to a plan."""

import time
from collections.abc import Callable

from blockpredict.geometry.conditioning import Conditioning
from blockpredict.geometry.volume_info import Normalization
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.volumes.conditioned import ConditionedVolume
from blockpredict.volumes.normalization import with_clip
from blockpredict.volumes.sources import Sources

_REPORT_SECONDS = 5.0


def conditioned(plan: PredictPlan, sources: Sources, report: Callable[[str], None]) -> PredictPlan:
    """Return the plan with what the input holds now. That of another model stays as it is."""
    volume, reported = sources.inputs[0], time.monotonic()
    if not (isinstance(volume, ConditionedVolume) and volume.is_written):
        return plan
    times = [point.times[0] for point in plan.time_points] or [volume.time]
    linear = plan.inputs[0].normalization
    found: list[tuple[Conditioning, Normalization | None]] = []

    def progress(share: float) -> None:
        nonlocal reported
        if time.monotonic() - reported >= _REPORT_SECONDS:
            reported = time.monotonic()
            report(f"Reading the input for its statistics: {(len(found) + share) / len(times):.1%}")

    for each in times:
        conditioning, own = volume.at_time(each).measure(progress)
        found.append((conditioning, with_clip(own, linear.clip) if own else None))
    points = tuple(
        point.model_copy(
            update={"conditioning": how, "normalizations": (own or point.normalizations[0],)}
        )
        for point, (how, own) in zip(plan.time_points, found, strict=False)
    )
    first = plan.inputs[0].model_copy(update={"normalization": found[0][1] or linear})
    return plan.model_copy(
        update={"inputs": (first,), "conditioning": found[0][0], "time_points": points}
    )
