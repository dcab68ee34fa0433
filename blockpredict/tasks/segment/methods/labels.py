"""`method: labels`."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from funlib.geometry import Roi
from numpy.typing import NDArray
from pydantic import model_validator

from blockpredict.config import SegmentConfig
from blockpredict.errors import ConfigError, StopRunError
from blockpredict.outputs.arrays import Outputs
from blockpredict.outputs.chunks import Chunks
from blockpredict.outputs.input_labels import InputLabels, as_ids
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.checked_reads import CheckedReader
from blockpredict.stages.output_stage import Arrays, OutputStage
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext, Written
from blockpredict.tasks.segment.block_input import BlockInput
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.method import Method
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.stages import Pass


class LabelsSettings(SegmentConfig):
    """For labels that exist already: it keeps their ids, to measure, mesh or convert them."""

    keeps_ids = True
    has_threshold = False

    @model_validator(mode="after")
    def _keeps_every_object(self) -> Self:
        if self.min_size:
            raise ValueError("has `min_size`, but labels keeps every object; remove it")
        if self.fill:
            raise ValueError("has `fill`, but labels keeps the objects as they are; remove it")
        return self

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        super().check_inputs(inputs)
        if inputs[0].normalize not in (None, "none"):
            raise ValueError("has `normalize`, but labels keeps the stored ids; set it to `none`")


class Labels(Method[LabelsSettings]):
    """The objects are the input's ids. It has no fragments and no merge."""

    Settings = LabelsSettings

    def check(self, sample: InputSample) -> None:
        sample.check_channels(1, "one channel of ids")
        if sample.volume.value_range:
            raise ConfigError(
                "segment.method labels takes ids, but the input is a prediction of real values. "
                "Use `components`, or predict with `argmax`."
            )
        try:
            for values, _ in () if self.plan.mask else sample.boxes():
                as_ids(values, self.plan.outputs[0].dtype)
        except StopRunError as error:
            raise ConfigError(str(error)) from error

    def label_block(self, given: BlockInput) -> Fragments:
        raise NotImplementedError

    def passes(self) -> list[Pass]:
        return []

    def stages(self) -> list[Stage[Plan]]:
        plan = self.plan
        return [
            Copy(plan=plan, name="s0", title="Labels", blocks=plan.blocks(), product=Arrays(plan))
        ]

    def segment_whole(self, given: BlockInput) -> NDArray[Any]:
        return as_ids(given.values[0], "uint64", given.inside)


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(OutputStage[SegmentPlan]):
    """Copies each block of ids. For a table alone, it records only their checksums."""

    reads_input = skips_masked = True

    @functools.cached_property
    def reader(self) -> CheckedReader:
        kind = CheckedReader if self.plan.stores_voxels else _InputReader
        return kind(self.plan, self.name, self.level)

    def open(self, context: StageContext) -> BlockProcessor:
        return _Copier(self.plan, context)


class _InputReader(CheckedReader):
    """Reads the labels from the input. An edit under a done block is found when the run ends."""

    def __init__(self, plan: Plan, stage: str, level: int) -> None:
        self._labels = functools.lru_cache(8)(functools.partial(InputLabels.open, plan))

    def read(self, output: OutputPlan, roi: Roi, time: int = 0) -> NDArray[Any]:
        return self._labels(time).read(roi)

    def pieces(self, output: OutputPlan, roi: Roi, time: int) -> Iterator[tuple[Roi, NDArray[Any]]]:
        yield roi, self.read(output, roi, time)


class _Copier(BlockProcessor):
    def __init__(self, plan: Plan, context: StageContext) -> None:
        self._plan, self._labels = plan, InputLabels(plan, context.sources)
        self._outputs = Outputs(plan, 0, context.time)

    def read(self, index: int) -> NDArray[Any]:
        return self._labels.read(self._plan.grid().roi(index))

    def write(self, index: int, result: NDArray[Any]) -> Written:
        plan, roi = self._plan, self._plan.grid().roi(index)
        if plan.stores_voxels:
            return Written(self._outputs.write(roi, [result]))
        return Written(Chunks(plan, plan.outputs[0], 0).checksums(roi, result))
