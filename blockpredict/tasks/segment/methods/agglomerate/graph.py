"""`output.graph`: the merges of an agglomeration, between its numbered fragments."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Annotated, cast

import numpy as np
from pydantic import AfterValidator

from blockpredict.config.fields import Location
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.plans import Plan
from blockpredict.stages.extra import Extra
from blockpredict.stages.file_export import FileExport, OneFile
from blockpredict.stages.stage import BlockProcessor, Stage, StageContext, everything
from blockpredict.storage.table_files import checked_table_path, write_table
from blockpredict.tasks.segment.contacts import COUNT, NUMBER, TOTAL
from blockpredict.tasks.segment.fragments import Integers
from blockpredict.tasks.segment.method import method_of
from blockpredict.tasks.segment.methods.agglomerate.merge_tree import MergeTree, basin_pairs
from blockpredict.tasks.segment.methods.agglomerate.method import Agglomerate
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.tasks.segment.ranges import Ranges, Rows, first_of_each
from blockpredict.tasks.segment.stages import Merge

# One of the two voxels of a merge's lowest edge. `label` is at first its place in its block.
_END = np.dtype([("number", "i8"), ("block", "i8"), ("label", "i8"), ("score", "f8")])


def require_agglomerate(key: str, plan: Plan) -> None:
    if not isinstance(method_of(cast(SegmentPlan, plan)), Agglomerate):
        raise ConfigError(f"output.{key} is only for `method: agglomerate`. Remove it.")


def fragment_numbers(earlier: Mapping[str, Stage[Plan]]) -> Merge:
    """Return the stage whose `labels` are an agglomeration's fragments, numbered like objects."""
    if "fragment-numbers" in earlier:
        return cast(Merge, earlier["fragment-numbers"])
    cut = cast(Merge, earlier["merge"]).cut
    how = cut.how._replace(
        merge_name="fragment-numbers",
        merge=lambda fragments: fragments.objects(basin_pairs(fragments), 0),
        report=None,
    )
    return replace(Merge.of(cut, how), title="Fragment numbers")


class Graph(Extra):
    """For `agglomerate`: a `.csv` or `.parquet` file with a row for each merge above the floor."""

    Setting = Annotated[Location, AfterValidator(checked_table_path)]
    task, purpose = "segment", "lists merges"

    def check(self, setting: str, plan: Plan) -> None:
        require_agglomerate("graph", plan)

    def stages(self, setting: str, earlier: Mapping[str, Stage[Plan]]) -> list[Stage[Plan]]:
        self.check(setting, earlier["s0"].plan)  # a started job may gain the key, and have no merge
        numbers = fragment_numbers(earlier)
        plan, floor = numbers.plan, Agglomerate(numbers.plan).floor
        export = GraphExport(
            plan=plan,
            name=f"graph-{float(floor / 255)}",  # so that another floor writes it again
            title="Graph",
            blocks=BlockGrid(plan.shape, plan.shape),
            product=OneFile(setting, plan, "graph"),
            needs=tuple(map(everything, (numbers, numbers.cut, earlier["merge"]))),
            numbers=numbers,
            floor=floor,
        )
        return [export] if numbers.name in earlier else [numbers, export]


@dataclass(frozen=True, eq=False, kw_only=True)
class GraphExport(FileExport[SegmentPlan]):
    """Writes the merges in the order of their lowest edges, whose voxels give `u` and `v`."""

    numbers: Merge
    floor: Fraction
    context: StageContext | None = None  # once it is open

    def timeout_seconds(self) -> float:
        return self.numbers.timeout_seconds() * self.plan.time_count

    def open(self, context: StageContext) -> BlockProcessor:
        return FileExport.open(replace(self, context=context), context)

    def write_file(self, draft: Path, check: Callable[[], None]) -> None:
        times = range(self.plan.time_count)
        rows = (rows for time in times for rows in self._rows(time, check))
        write_table(draft, self.product.path, self._columns, rows)

    @property
    def _columns(self) -> np.dtype[np.void]:
        time = [("t", "i8")] * bool(self.plan.time_points)
        return np.dtype([*time, ("u", "u8"), ("v", "u8"), ("score", "f8")])

    def _rows(self, time: int, check: Callable[[], None]) -> Iterator[Rows]:
        assert self.context
        fragments = self.numbers.cut.tables(replace(self.context, time=time), check)
        by_block, by_number = (Ranges(_END, key, fragments.scratch) for key in ("block", "number"))
        for merges in MergeTree.reaching(self.floor, self.floor, fragments).merges(self.floor):
            by_block.add(_ends(merges, fragments.grid))
        labels = self.numbers.labels(time)
        for batch in by_block:
            for ends in np.split(batch, first_of_each(batch["block"])[1:]):
                check()
                ends["label"] = labels.at(int(ends["block"][0]), ends["label"])
            by_number.add(batch)
        for ends in by_number:  # of each two, the lower voxel was added first
            rows = np.full(len(ends) // 2, time, self._columns)
            rows["u"], rows["v"] = ends["label"].reshape(-1, 2).T
            rows["score"] = ends["score"][::2]
            yield rows


def _ends(merges: Integers, grid: BlockGrid) -> Rows:
    ends, (index, axis) = np.empty(2 * len(merges), _END), np.divmod(merges[:, NUMBER], 3)
    lower = np.stack(np.unravel_index(index, grid.shape), 1)
    voxels = np.concatenate([lower, lower + np.eye(3, dtype=int)[axis]])
    cells, (z, y, x) = voxels // grid.block_shape, (voxels % grid.block_shape).T
    sides = np.minimum(grid.block_shape, grid.shape - cells * grid.block_shape)
    ends["block"] = np.ravel_multi_index(tuple(cells.T), grid.counts)
    ends["label"] = (z * sides[:, 1] + y) * sides[:, 2] + x
    ends["number"] = np.tile(merges[:, NUMBER], 2)
    ends["score"] = np.tile(merges[:, TOTAL] / (255 * merges[:, COUNT]), 2)
    return ends
