"""The labels of a job that keeps its input's ids, read from that input."""

import weakref
from typing import Any, Self

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.errors import StopRunError
from blockpredict.outputs.chunks import Chunks
from blockpredict.plans import Plan
from blockpredict.volumes.sources import Sources


class InputLabels:
    """Reads regions of the output at the time point of `sources`, as c, z, y, x."""

    def __init__(self, plan: Plan, sources: Sources) -> None:
        self.output, self.chunks = plan.outputs[0], Chunks(plan, plan.outputs[0], 0)
        self._volume, self._mask, self._corner = (
            sources.inputs[0],
            sources.mask_on(plan),
            plan.corner,
        )

    @classmethod
    def open(cls, plan: Plan, time: int) -> Self:
        """Open the input and the mask for as long as the result lives."""
        sources = Sources(plan.config, {})
        labels = cls(plan, sources.at(plan, time))
        weakref.finalize(labels, sources.close)
        return labels

    def read(self, roi: Roi) -> NDArray[Any]:
        inside = self._mask.read(roi + self._corner) if self._mask else None
        return as_ids(self._volume.read(roi + self._corner), self.output.dtype, inside)


def as_ids(
    values: NDArray[Any], dtype: str, inside: NDArray[np.bool_] | None = None
) -> NDArray[Any]:
    """Convert ids, with 0 outside the mask. A value that would change stops the run."""
    values = values if inside is None else np.where(inside, values, values.dtype.type(0))
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    is_id = values >= 0
    if values.dtype.kind == "f":
        is_id &= np.isfinite(values) & (values == np.floor(values))
    if not is_id.all():
        raise StopRunError(
            f"The input has the value {values[~is_id][0]:g}, but ids are whole numbers from 0. "
            "Leave those voxels out with a mask, or use another segment.method."
        )
    if (highest := int(values.max(initial=0))) > np.iinfo(dtype).max:
        raise StopRunError(
            f"The input has the id {highest}, too large for output.dtype {dtype}. Set a wider one."
        )
    return values.astype(dtype)
