"""The plan of a prediction."""

from collections.abc import Sequence
from typing import Any, Self, cast

from blockpredict.config import Activation, key_of
from blockpredict.geometry.affinities import Offsets
from blockpredict.geometry.conditioning import Conditioning
from blockpredict.geometry.model_info import ModelInfo
from blockpredict.geometry.regridding import AxisMap
from blockpredict.geometry.volume_info import VolumeInfo
from blockpredict.plans import OutputPlan, Plan, TimePoint


class PredictOutput(OutputPlan):
    """One output, and which of the model's values it holds."""

    select: int | str | None
    activation: Activation
    # The label that each logit paints where it is positive. `channels` are then a score for each
    # label, of which the painted one is highest.
    regions: tuple[int, ...] = ()
    denormalize: bool = False

    @property
    def argmax(self) -> bool:
        return self.values == "classes"

    @property
    def bounds(self) -> tuple[float, float] | None:
        if self.activation == "none" or self.denormalize:
            return None
        return (-1, 1) if self.activation == "tanh" else (0, 1)


class PredictTimePoint(TimePoint):
    """One time point, with what the model's own preprocessing has measured there."""

    statistics: dict[str, list[float]] | None = None
    conditioning: Conditioning | None = None


class PredictPlan(Plan):
    """A job that applies a model."""

    task: str = "model"
    model: ModelInfo
    outputs: tuple[PredictOutput, ...]
    time_points: tuple[PredictTimePoint, ...] = ()
    # Set if the model's result is resampled. The output voxels of this plan are then those of the
    # first input as it is given, and this is where they lie among the model's.
    regridding: tuple[AxisMap, ...] | None = None
    conditioning: Conditioning | None = None  # of an nnU-Net's input, once that is written

    def fingerprint(self) -> dict[str, Any]:
        factory, count = self.config.model.factory, len(self.outputs)
        axes = self.config.model.axes
        return {
            "model.axes": () if "".join(axes) == "zyx"[-self.model.ndim :] else axes,
            # Two classes of one file can share their weights, and so their hash. The file may move.
            "model.factory": factory and factory.rpartition(":")[2],
            "the hash of the model's weights and source": self.model.digest,
            "model.vectors": self.config.model.vectors or None,
        } | {f"{key_of('output', i, count)}.argmax": o.argmax for i, o in enumerate(self.outputs)}

    def provenance(self) -> dict[str, Any]:
        precision = self.config.model.precision
        own = {"precision": precision, "weights_hash": f"xxh3-128:{self.model.digest}"}
        return own | ({"statistics": "fixed"} if self.model.fixes_norms else {})

    def neighborhood_of(self, output: OutputPlan) -> Offsets:
        each = self.model.neighborhoods
        return each[self.outputs.index(output)] if each else ()

    def diameter(self) -> float | None:
        if (given := self.config.model.diameter) and self.config.output[0].grid == "input":
            return given
        own = self.model.diameter
        return own and own * (self.inputs[0].info.voxel_size[2] / self.voxel_size[2])

    def statistics(self, time: int) -> object:
        point = self.point(time)
        found = super().statistics(time), point.statistics, point.conditioning
        return [each for each in found if each] or None

    @property
    def crops_by_statistics(self) -> bool:
        return self.conditioning is not None

    def point(self, time: int) -> PredictTimePoint:
        if self.time_points:
            return self.time_points[time]
        common, statistics = dict(super().point(time)), self.model.statistics
        return PredictTimePoint(**common, statistics=statistics, conditioning=self.conditioning)

    def with_points(self, points: Sequence[TimePoint]) -> Self:
        first = cast(PredictTimePoint, points[0])
        model = self.model.model_copy(update={"statistics": first.statistics})
        own = {"model": model, "conditioning": first.conditioning}
        return super().with_points(points).model_copy(update=own)

    @property
    def base(self) -> VolumeInfo:
        first = self.inputs[0].info
        return first.as_given if self.regridding else first

    @property
    def why_inexact(self) -> tuple[str, ...]:
        return (*self.model.inexact, *super().why_inexact)
