"""What the stages that fill the output arrays have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from blockpredict.outputs.arrays import Outputs, checksum
from blockpredict.outputs.lifecycle import clear_output, create_level
from blockpredict.plans.plan import OutputPlan
from blockpredict.runfolder.checksums import Checksums
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.stage import Stage, StoredReader


@dataclass(frozen=True, eq=False, kw_only=True)
class OutputStage(Stage):
    """A stage that writes one level of each output that has it."""

    level: int = 0

    def stored_reader(self, folder: RunFolder) -> StoredReader:
        arrays = Outputs(self.plan, self.level).arrays
        return lambda index: [array.read(self.grid.roi(index)) for array in arrays]

    def remake_array(self, output: OutputPlan) -> None:
        """Create this stage's array of an OME-Zarr image again, empty."""
        clear_output(output.array_path(self.level))
        create_level(self.plan, output, self.level)


class BlockWriter:
    """Writes the blocks of an `OutputStage`, each after its checksum."""

    def __init__(self, stage: OutputStage, folder: RunFolder, device: str = "cpu") -> None:
        self._stage = stage
        self._outputs = Outputs(stage.plan, stage.level)
        self._checksums = Checksums(folder, stage.plan, device)

    def write(self, index: int, blocks: Sequence[NDArray[Any]]) -> None:
        """`blocks` has the values for each output, as c, z, y, x."""
        self._outputs.check_run_id()
        self._checksums.record(self._stage.number, index, checksum(blocks))
        self._outputs.write(self._stage.grid.roi(index), blocks)
