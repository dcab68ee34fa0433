"""What a model's own preprocessing measures: a package's statistics, or an nnU-Net's box."""

from collections.abc import Iterator, Mapping
from typing import Any

from blockpredict.plans import CensusPlan, TimePoint
from blockpredict.tasks.measuring import Census, Measuring
from blockpredict.tasks.predict.plan import PredictPlan
from blockpredict.tasks.predict.sources import PredictSources
from blockpredict.volumes.conditioned import ConditionedVolume
from blockpredict.volumes.normalization import with_clip


class PredictMeasuring(Measuring[PredictPlan, PredictSources]):
    """Adds those to what `input.normalize` asks for."""

    def needed(self) -> Iterator[CensusPlan]:
        yield from super().needed()
        if isinstance(first := self.sources.inputs[0], ConditionedVolume):
            grid = first.census().grid
            yield CensusPlan(
                input=0,
                kind="box",
                shape=grid.shape,
                block_shape=grid.block_shape,
                order=first.order,
                mirror=first.mirror,
            )

    def takes_values_of(self, number: int) -> bool:
        return super().takes_values_of(number) or self.plan.model.statistics is not None

    def census(self, planned: CensusPlan) -> Census:
        first = self.sources.inputs[0]
        if planned.kind == "box" and isinstance(first, ConditionedVolume):
            return first.census(planned.block_shape)
        return super().census(planned)

    def point(self, results: Mapping[CensusPlan, Any]) -> TimePoint:
        point, first, update = super().point(results), self.sources.inputs[0], dict[str, Any]()
        if self.plan.model.statistics is not None and (own := self.sources.model.preprocessing):
            update["statistics"] = own.measure([sample.whole for sample in results.values()])
        for planned, found in results.items():
            if planned.kind == "box" and isinstance(first, ConditionedVolume):
                update["conditioning"], linear = first.measure(found)
                if linear:
                    update["normalizations"] = (with_clip(linear, point.normalizations[0].clip),)
        return point.model_copy(update=update)
