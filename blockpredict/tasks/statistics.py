"""The stages that read whole inputs for their statistics, and revise the plan with them."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.errors import RefusedError, StopRunError
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.geometry.mirroring import mirrored
from blockpredict.geometry.planes import in_order, inverse, transposed
from blockpredict.plans import CensusPlan, Plan
from blockpredict.stages.small_files import FileWriter, SmallFiles
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext, whole_volume
from blockpredict.tasks.measuring import Count, Measuring
from blockpredict.volumes.resampled import changed_with_given
from blockpredict.volumes.sources import Sources

MeasuringType = type[Measuring[Plan, Sources]]


def statistics_stages(plan: Plan, measuring: MeasuringType) -> list[Stage[Plan]]:
    """Return a stage for each of the plan's censuses and one that joins them, or none."""
    passes = [
        CensusStage(
            plan=plan,
            name=(name := f"census{number}"),
            title="Input" if len(plan.censuses) == 1 else f"Input {number}",
            blocks=BlockGrid(each.shape, each.block_shape, plan.time_count),
            product=SmallFiles(plan, name, ".npz"),
            planned=each,
            measuring=measuring,
        )
        for number, each in enumerate(plan.censuses)
    ]
    joining = StatisticsStage(
        plan=plan,
        name="statistics",
        title="Statistics",
        blocks=BlockGrid(plan.shape, plan.shape, plan.time_count),
        product=_Results(plan, "statistics", ".json"),
        needs=tuple(map(whole_volume, passes)),
        passes=tuple(passes),
        measuring=measuring,
    )
    return [*passes, joining] if passes else []


class _Results(SmallFiles):
    """The statistics of each time point."""

    is_scratch = False


@dataclass(frozen=True, eq=False, kw_only=True)
class CensusStage(Stage[Plan]):
    """Counts each block of one input, whatever the ROI and the mask."""

    reads_input = True

    product: SmallFiles
    planned: CensusPlan
    measuring: MeasuringType

    def reads(self, number: int) -> bool:
        return number == self.planned.input

    def input_region(self, block: Roi, time: int) -> Roi:
        source, back = self.plan.inputs[self.planned.input], inverse(self.planned.order)
        if self.planned.kind == "box" or self.planned.shape != source.info.shape:  # not resampled
            shape = in_order(self.planned.shape, back)
            given = mirrored(transposed(block, back), self.planned.mirror, shape)
            block = changed_with_given(source.info, given)
        return block - Coordinate(source.origin)

    def mask_region(self, block: Roi) -> None:
        return None

    @property
    def block_bytes(self) -> int:
        info = self.plan.inputs[self.planned.input].info
        return int(self.blocks.roi(0).size) * info.channels * np.dtype(info.dtype).itemsize

    def describe_block(self, index: int) -> str:
        time = f"t {self.blocks.time(index)}, " if self.plan.time_points else ""
        where = self.plan.describe_region(self.blocks.roi(index))
        return f"block {index} of the input's statistics ({time}{where})"

    def open(self, context: StageContext) -> BlockProcessor:
        census = self.measuring(self.plan, context.sources, context.time).census(self.planned)

        def count(index: int, _: Callable[[int], None]) -> bytes:
            arrays: dict[str, Any] = census.count(self.blocks.roi(index))
            np.savez_compressed(packed := io.BytesIO(), **arrays)
            return packed.getvalue()

        return FileWriter(self.product, count)

    def counts(self, time: int, before_each: Callable[[int], None]) -> Iterator[Count]:
        for index in range(time * self.blocks.per_time, (time + 1) * self.blocks.per_time):
            before_each(0)
            with np.load(self.product.file(index)) as arrays:
                yield dict(arrays)


@dataclass(frozen=True, eq=False, kw_only=True)
class StatisticsStage(Stage[Plan]):
    """Joins the counts of each time point into its statistics."""

    revises_plan = True

    product: _Results
    passes: tuple[CensusStage, ...]
    measuring: MeasuringType

    def describe_block(self, index: int) -> str:
        return "the input's statistics" + f" at t {index}" * bool(self.plan.time_points)

    def open(self, context: StageContext) -> BlockProcessor:
        measuring = self.measuring(self.plan, context.sources, context.time)

        def join(time: int, before_pass: Callable[[int], None]) -> bytes:
            try:
                results = {
                    stage.planned: measuring.census(stage.planned).join(
                        stage.counts(time, before_pass)
                    )
                    for stage in self.passes
                }
                return measuring.point(results).model_dump_json().encode()
            except RefusedError as error:  # such as a constant input
                raise StopRunError(str(error)) from error

        return FileWriter(self.product, join)

    def revised_plan(self) -> Plan:
        kind, times = type(self.plan.point(0)), range(self.plan.time_count)
        return self.plan.with_points(
            [kind.model_validate_json(self.product.file(time).read_bytes()) for time in times]
        )
