"""`output.table`: a segmentation's table of objects."""

import csv
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator

from blockpredict.config.fields import Location
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.plans import Plan
from blockpredict.stages.extra import Extra
from blockpredict.stages.file_export import FileExport, OneFile
from blockpredict.stages.stage import Stage, everything
from blockpredict.storage.locations import is_url
from blockpredict.tasks.segment.stages import Merge

_ROWS_AT_ONCE = 100_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _local_csv(path: str) -> str:
    if is_url(path) or not path.lower().endswith(".csv"):
        raise ValueError("must be a local file whose name ends in .csv")
    return path


class Table(Extra):
    """A CSV file with a row for each object."""

    Setting = Annotated[Location, AfterValidator(_local_csv)]
    task, purpose = "segment", "lists objects"

    def stages(self, setting: str, earlier: Mapping[str, Stage[Plan]]) -> list[Stage[Plan]]:
        merge = cast(Merge, earlier["merge"])
        plan = merge.plan
        return [
            TableExport(
                plan=plan,
                name="table",
                title="Table",
                blocks=BlockGrid(plan.shape, plan.shape),
                product=OneFile(setting, plan, "table"),
                needs=(everything(merge),),
                merge=merge,
            )
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class TableExport(FileExport[Plan]):
    """Writes the table from the last merge, one time point after another."""

    merge: Merge

    def timeout_seconds(self) -> float:
        return self.merge.timeout_seconds() * self.plan.time_count

    def write_file(self, draft: Path, check: Callable[[], None]) -> None:
        axes, has_time = "zyx"[-self.plan.ndim :], bool(self.plan.time_points)
        places = [f"{name}_{axis}" for name in ("centroid", "begin", "end") for axis in axes]
        with draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["t"] * has_time + ["id", "voxels", "volume", *places, "units"])
            for time in range(self.plan.time_count):
                measures = self.merge.measures(time)
                for start in range(0, len(measures), _ROWS_AT_ONCE):
                    check()
                    rows = self._rows(start + 1, measures[start : start + _ROWS_AT_ONCE])
                    writer.writerows([time] * has_time + row for row in rows)

    def _rows(self, first_id: int, measures: NDArray[Any]) -> Iterator[list[Any]]:
        plan, voxels = self.plan, measures["voxels"]
        corners = (
            measures["sums"] / voxels[:, np.newaxis] + 0.5,
            measures["begin"],
            measures["end"],
        )
        places = [(each * plan.voxel_size + plan.offset)[:, -plan.ndim :] for each in corners]
        numbers = np.column_stack([voxels * math.prod(plan.voxel_size[-plan.ndim :]), *places])
        units = plan.units or ""
        units = f"'{units}" if units.startswith(_FORMULA_STARTS) else units
        for label, (count, row) in enumerate(
            zip(voxels.tolist(), numbers.tolist(), strict=True), first_id
        ):
            yield [label, count, *(f"{value:.12g}" for value in row), units]
