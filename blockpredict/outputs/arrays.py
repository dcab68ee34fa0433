"""Moving the slabs of blocks in and out of the output arrays."""

import itertools
import math
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorstore as ts
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.errors import StopRunError, describe
from blockpredict.geometry.blocks import slices_of
from blockpredict.outputs.chunks import Chunks
from blockpredict.outputs.metadata import compressor
from blockpredict.outputs.store import store_of
from blockpredict.plans import OutputPlan, Plan
from blockpredict.storage.folder import Folder

_COPIED_BYTES = 64 << 20  # of one slab's files, while they are written
# tensorstore gives the system's error only as text.
_LASTING_FAULT = re.compile(
    "No space left|quota exceeded|Read-only file system|Permission denied|Operation not permitted"
    "|File too large|PERMISSION_DENIED|UNAUTHENTICATED"
)


@contextmanager
def stopping_at_lasting_faults(location: str) -> Iterator[None]:
    """Stop the job at a failed write that another try would not fix, as on a full disk."""
    try:
        yield
    except (ValueError, OSError) as error:
        if _LASTING_FAULT.search(str(error)):
            raise StopRunError(
                f"Can't write to {location}: {describe(error)}\n"
                "Free some space or fix the permissions."
            ) from error
        raise


class OutputArray:
    """One level of an output at one time point, as c, z, y, x whatever axes it stores."""

    def __init__(self, plan: Plan, output: OutputPlan, level: int, time: int = 0) -> None:
        self.output, self._time, self.chunks = output, time, Chunks(plan, output, level)
        self._files = self.chunks.files
        self.store = self._files.open(time, keeps_zeros=False)
        # Chunks of zeros need no file, except in a writer's first slab. So an array with a done
        # block and no file at all has been emptied, whatever stopped the run.
        self._writer = self._files.open(time, keeps_zeros=True)

    def region(self, roi: Roi) -> ts.TensorStore:
        return self.store[(slice(None), *roi.to_slices())]

    def read(self, roi: Roi) -> NDArray[Any]:
        return self.region(roi).read().result()

    def holds(self, roi: Roi, values: NDArray[Any]) -> bool:
        try:
            return np.array_equal(self.read(roi), values)
        except ValueError:  # a torn chunk
            return False

    def write(self, roi: Roi, values: NDArray[Any]) -> None:
        """Write a slab, and return once it is durable."""
        try:
            self._write(roi, values)
        except ValueError:
            # An edge chunk is read before it is written, so a torn one would fail every time.
            folder = Folder(self._files.path)
            for name in self._files.file_names(roi, self._time):
                folder.store.write(name, None).result()
            self._write(roi, values)
        self._writer = self.store

    def _write(self, roi: Roi, values: NDArray[Any]) -> None:
        with stopping_at_lasting_faults(self._files.path):
            self._write_files(roi, values)

    def _write_files(self, roi: Roi, values: NDArray[Any]) -> None:
        """Write each file from a copy without gaps, which tensorstore compresses faster."""
        shape = self._files.pieces_of(roi)
        at_once = max(2, _COPIED_BYTES // (math.prod(shape) * self.output.voxel_bytes))
        running: deque[ts.Future[Any]] = deque()
        try:
            for corner in itertools.product(*map(range, roi.begin, roi.end, shape)):
                if len(running) == at_once:
                    running.popleft().result()
                file = Roi(corner, shape).intersect(roi)
                part = np.ascontiguousarray(values[:, *slices_of(file, roi)])
                running.append(self._files.write(self._writer, file, part))
            while running:
                running.popleft().result()
        finally:
            for write in running:  # none may go on after an error
                write.exception()


class Outputs:
    """The arrays of one level of a job's outputs, at one time point."""

    def __init__(self, plan: Plan, level: int = 0, time: int = 0) -> None:
        _check_slabs(plan)
        self._plan = plan
        self._is_complete: dict[str, bool] = {}
        self._stores = [store_of(output) for output in plan.outputs]
        self.arrays = [OutputArray(plan, output, level, time) for output in plan.outputs_at(level)]

    def check_run_id(self) -> None:
        """Stop if an output was replaced, since an open handle would write into the new array."""
        for store in self._stores:
            record = store.record()
            if record.get("run_id") != self._plan.run_id:
                raise StopRunError(f"{store.path} was deleted or replaced during the run.")
            self._is_complete[store.path] = bool(record.get("complete"))

    def write(self, roi: Roi, blocks: Sequence[NDArray[Any]]) -> dict[int, int]:
        """Write a slab of each array, given as c, z, y, x. Return the checksums of its chunks."""
        self.check_run_id()
        checksums: dict[int, int] = {}
        for array, values in zip(self.arrays, blocks, strict=True):
            # A complete output is computed again only for the sake of another that was lost.
            if not (self._is_complete[array.output.blocks_path] and array.holds(roi, values)):
                array.write(roi, values)
            checksums |= array.chunks.checksums(roi, values)
        return checksums


def _check_slabs(plan: Plan) -> None:
    """Stop if two slabs would share a chunk: they are written at once, so one would be lost."""
    axis, rows = plan.slab_axis, plan.slab_rows
    if rows is None or rows >= plan.grid().roi(0).shape[axis]:
        return
    for output in plan.outputs:
        if rows % output.chunks[axis]:
            raise StopRunError(
                f"The plan's slabs of {rows} rows cut through the chunks of {output.path}. "
                "Start again with --overwrite."
            )


def compressed_share(values: NDArray[Any], output: OutputPlan) -> float:
    """Return the share of their size that these values keep when compressed."""
    metadata = {"compressor": compressor(output), "chunks": values.shape}
    spec = {"driver": "zarr", "kvstore": "memory://", "metadata": metadata}
    store = ts.open(spec, create=True, dtype=values.dtype, shape=values.shape).result()
    store.write(values).result()
    assert store.kvstore
    return len(store.kvstore.read("0.0.0.0").result().value) / values.nbytes
