"""The stage that makes an OME-TIFF from an output's stored blocks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from blockpredict.config.export_paths import tiff_path
from blockpredict.formats.tiff.writing import PIECE_BYTES, write_ome_tiff
from blockpredict.geometry.blocks import BlockGrid
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.file_export import FileExport
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import Stage

_SLOWEST_BYTES_PER_SECOND = 2e6


@dataclass(frozen=True, eq=False, kw_only=True)
class TiffExport(FileExport):
    """Writes one output's TIFF file, with all its time points, as a single block."""

    output: OutputPlan

    @classmethod
    def planned(cls, plan: Plan, earlier: Sequence[Stage]) -> Sequence[Stage]:
        finest = [stage for stage in earlier if isinstance(stage, OutputStage) and not stage.level]
        stages: list[Stage] = []
        for index, output in enumerate(plan.outputs):
            if file := tiff_path(output.path):
                stage = cls(
                    plan=plan,
                    number=len(earlier) + len(stages),
                    name=f"tiff{index}",
                    title="TIFF" if len(plan.outputs) == 1 else f"TIFF {index}",
                    grid=BlockGrid(plan.shape, plan.shape),
                    needs=finest[-1],
                    output=output,
                    file=Path(file),
                )
                stages.append(stage)
        return stages

    @property
    def block_bytes(self) -> int:
        return min(2 * PIECE_BYTES, self._voxel_bytes)

    @property
    def _voxel_bytes(self) -> int:
        return math.prod(self.plan.shape) * self.plan.time_count * self.output.voxel_bytes

    def timeout_seconds(self) -> float:
        return super().timeout_seconds() + self._voxel_bytes // _SLOWEST_BYTES_PER_SECOND

    def write_file(self, draft: Path, folder: RunFolder, check: Callable[[], None]) -> None:
        write_ome_tiff(self.plan, self.output, draft, check)


def exports_among(stages: Sequence[Stage]) -> list[TiffExport]:
    return [stage for stage in stages if isinstance(stage, TiffExport)]
