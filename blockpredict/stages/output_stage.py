"""What the stages that fill the output arrays have in common."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.outputs.arrays import Outputs, checksum
from blockpredict.outputs.lifecycle import clear_output, create_level
from blockpredict.plans import OutputPlan
from blockpredict.runfolder.checksums import Checksums
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.stage import Stage, StoredReader

_SLABS_BEHIND = 2  # one is compressed while the other waits for storage


@dataclass(frozen=True, eq=False, kw_only=True)
class OutputStage(Stage):
    """A stage that writes one level of each output that has it."""

    level: int = 0

    def slabs(self, index: int) -> list[Roi]:
        return self.plan.slabs(self.grid.roi(index))

    def stored_reader(self, folder: RunFolder) -> StoredReader:
        arrays_at = functools.lru_cache(8)(
            lambda point: Outputs(self.plan.at(point), self.level).arrays
        )
        arrays_at(0)  # so that a missing array is an error now

        def read(index: int) -> Iterator[tuple[Roi, list[NDArray[Any]]]]:
            point, own = divmod(index, len(self.grid))
            return ((roi, [a.read(roi) for a in arrays_at(point)]) for roi in self.slabs(own))

        return read

    def remake_array(self, output: OutputPlan) -> None:
        """Create this stage's array of an OME-Zarr image again, empty."""
        clear_output(output.array_path(self.level))
        create_level(self.plan, output, self.level)


class BlockWriter:
    """Writes the blocks of an `OutputStage` slab by slab, each slab after its checksum."""

    def __init__(self, stage: OutputStage, folder: RunFolder, device: str = "cpu") -> None:
        self._stage = stage
        self._outputs = Outputs(stage.plan, stage.level)
        self._checksums = Checksums(folder, stage.plan, device)

    def write(self, index: int, slab: int, blocks: Sequence[NDArray[Any]]) -> None:
        """Write one slab of a block. `blocks` has the values for each output, as c, z, y, x."""
        self._outputs.check_run_id()
        in_stage = self._stage.plan.point * len(self._stage.grid) + index
        self._checksums.record(self._stage.number, in_stage, checksum(blocks, slab))
        self._outputs.write(self._stage.slabs(index)[slab], blocks)


class WritesBehind:
    """Runs the writes of one block's slabs on other threads, a few at a time."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_SLABS_BEHIND, "write-behind")
        self._running: deque[Future[None]] = deque()

    def add(self, write: Callable[[], None]) -> None:
        """Start a write, after waiting for room. Raise the error of an earlier one."""
        while len(self._running) >= _SLABS_BEHIND or (self._running and self._running[0].done()):
            self._running[0].result()  # a failed write stays, to fail every later call
            self._running.popleft()
        self._running.append(self._threads.submit(write))

    def wait(self) -> None:
        """Return once no write is running, whether or not they succeeded."""
        self._threads.shutdown()

    def raise_errors(self) -> None:
        for write in self._running:
            write.result()
