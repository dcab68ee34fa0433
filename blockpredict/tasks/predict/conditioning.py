"""Adding the result of a pass over an nnU-Net's input to a plan."""

import time
from collections.abc import Callable

from blockpredict.geometry.conditioning import Conditioning
from blockpredict.geometry.volume_info import Normalization
from blockpredict.plans import Plan
from blockpredict.volumes.conditioned import ConditionedVolume
from blockpredict.volumes.normalization import with_clip
from blockpredict.volumes.sources import Sources

_REPORT_SECONDS = 5.0


class Conditioner:
    """Reads each time point of a job's input at most once. `report` is told the progress."""

    def __init__(self, sources: Sources, report: Callable[[str], None]) -> None:
        self._sources, self._report = sources, report
        self._found: dict[int, tuple[Conditioning, Normalization | None]] = {}
        self._reported = time.monotonic()

    def measured(self, plan: Plan) -> Plan:
        """Return the plan with what the input holds now. That of another model stays as it is."""
        volume = self._sources.inputs[0]
        if not (isinstance(volume, ConditionedVolume) and volume.is_written):
            return plan
        times = [point.times[0] for point in plan.time_points] or [volume.time]
        linear, found = plan.inputs[0].normalization, []
        for number, each in enumerate(times):
            if each not in self._found:
                progress = self._progress(number, len(times))
                self._found[each] = volume.at_time(each).measure(progress)
            conditioning, own = self._found[each]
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

    def _progress(self, number: int, count: int) -> Callable[[float], None]:
        def progress(share: float) -> None:
            if time.monotonic() - self._reported >= _REPORT_SECONDS:
                self._reported = time.monotonic()
                self._report(
                    f"Reading the input for its statistics: {(number + share) / count:.1%}"
                )

        return progress
