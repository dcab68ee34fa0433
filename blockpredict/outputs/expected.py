"""An output that is planned but not written yet, as the input of a later job's plan."""

import numpy as np

from blockpredict.errors import VolumeError
from blockpredict.outputs.metadata import chunk_shape, placement, stored_shape
from blockpredict.outputs.provenance import ATTRIBUTE, raw_grid
from blockpredict.plans import OutputPlan, Plan
from blockpredict.volumes.stored import Slices, StoredArray


def expected_arrays(plan: Plan) -> dict[str, StoredArray]:
    """Return what a job will write, by each path under which it can be read."""
    arrays = {}
    for output in plan.outputs:
        for level in range(output.levels):
            arrays[output.array_path(level)] = _expected(plan, output, level)
        arrays[output.blocks_path] = arrays[output.array_path()]
    return arrays


def _expected(plan: Plan, output: OutputPlan, level: int) -> StoredArray:
    def refuse_to_read(_: Slices) -> np.ndarray:
        raise VolumeError(f"{output.blocks_path} is not written yet.")

    record = {"run_id": plan.run_id, "complete": True, "range": output.range, "recipe": plan.recipe}
    return StoredArray(
        format=f"zarr {output.zarr_format}, not written yet",
        shape=tuple(stored_shape(plan, output, plan.levels[level].shape)),
        dtype=np.dtype(output.dtype),
        read=refuse_to_read,
        chunks=tuple(chunk_shape(plan, output, output.chunks)),
        attributes=placement(plan, output, level)
        | {ATTRIBUTE: record | {"raw_grid": raw_grid(plan)}},
        is_written=False,
    )
