"""The stage that writes a segmentation's table of objects."""

import csv
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Flags
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.file_export import FileExport
from blockpredict.stages.stage import Stage
from blockpredict.tasks.segment.piece_files import Tables
from blockpredict.tasks.segment.stages import Merge

_ROWS_AT_ONCE = 100_000
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Table(FileExport):
    """Writes `output.table` from the last merge."""

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        if not (table := plan.config.output[0].table):
            return []
        merge = [stage for stage in earlier if isinstance(stage, Merge)][-1]
        return [
            cls(
                plan=plan,
                number=len(earlier),
                name="table",
                title="Table",
                grid=merge.grid,
                needs=merge,
                file=Path(table),
            )
        ]

    def missing_sources(self, folder: RunFolder) -> list[tuple[Stage, Flags]]:
        return [(self._merge, self._merge.missing(folder))]

    def timeout_seconds(self) -> float:
        return self._merge.timeout_seconds()

    def write_file(self, draft: Path, folder: RunFolder, check: Callable[[], None]) -> None:
        measures, axes = Tables(self._merge.file(folder))["measures"], "zyx"[-self.plan.ndim :]
        places = [f"{name}_{axis}" for name in ("centroid", "begin", "end") for axis in axes]
        with draft.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "voxels", "volume", *places, "units"])
            for start in range(0, len(measures), _ROWS_AT_ONCE):
                check()
                writer.writerows(self._rows(start + 1, measures[start : start + _ROWS_AT_ONCE]))

    @property
    def _merge(self) -> Merge:
        assert isinstance(self.needs, Merge)
        return self.needs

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
