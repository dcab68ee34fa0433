"""Reading an output from its blocks, or from its export once those were deleted."""

import weakref
from typing import Any

from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config import VolumeConfig
from blockpredict.errors import OutputError
from blockpredict.outputs.arrays import OutputArray
from blockpredict.outputs.chunks import Chunks
from blockpredict.outputs.input_labels import InputLabels
from blockpredict.plans import OutputPlan, Plan
from blockpredict.volumes.opening import open_volume


class ExportedArray:
    """The finest level of an export at one time point, through the reader of its format."""

    def __init__(self, plan: Plan, output: OutputPlan, time: int) -> None:
        self.output, self.chunks = output, Chunks(plan, output, 0)
        setting = VolumeConfig(path=output.path, time=time if plan.time_count > 1 else None)
        self._volume = open_volume(setting, "output")
        weakref.finalize(self, self._volume.close)

    def read(self, roi: Roi) -> NDArray[Any]:
        return self._volume.read(roi).astype(self.output.dtype, copy=False)  # MRC widens some


Readable = OutputArray | ExportedArray | InputLabels


def open_to_read(plan: Plan, output: OutputPlan, level: int = 0, time: int = 0) -> Readable:
    """Open one level of an output at one time point. It is read as c, z, y, x."""
    if not plan.stores_voxels:
        return InputLabels.open(plan, time)
    if output.has_blocks:
        return OutputArray(plan, output, level, time)
    if output.format == "table":
        raise OutputError(
            f"The labels behind {output.path} were deleted with {output.blocks_path}. "
            "To make them again, run with --overwrite."
        )
    assert not level
    return ExportedArray(plan, output, time)
