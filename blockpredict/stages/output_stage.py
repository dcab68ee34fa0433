"""What the stages that fill the output arrays have in common."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import is_url
from blockpredict.geometry.blocks import Flags
from blockpredict.outputs.chunks import Chunks
from blockpredict.outputs.lifecycle import create_again, is_created
from blockpredict.outputs.reading import Readable, open_to_read
from blockpredict.outputs.store import store_of, stored_level
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.stages.checked_reads import CheckedReader
from blockpredict.stages.product import Obstacle, Product
from blockpredict.stages.stage import AnyPlan, Stage

_SLABS_BEHIND = 2  # one is compressed while the other waits for storage
MOST_BLOCKS_AT_A_GLANCE = 100_000


def clipped_counter(output: int) -> str:
    """Return the name of the counter of an output's values that lay outside its range."""
    return f"clipped{output}"


class Arrays(Product):
    """One level of each output that has it. The parts of a block are its chunks."""

    has_checksums = True

    def __init__(self, plan: Plan, level: int = 0) -> None:
        self._plan, self.level, outputs = plan, level, plan.outputs_at(level)
        self._outputs = [output for output in outputs if output.has_blocks and plan.stores_voxels]
        # Without blocks, an export stands in for the finest level. A table can't.
        outputs = [o for o in outputs if o.has_blocks or not (level or o.format == "table")]
        self._opened = functools.lru_cache(8)(
            lambda time: [open_to_read(plan, output, level, time) for output in outputs]
        )

    @property
    def path(self) -> str:
        return " or ".join(output.array_path(self.level) for output in self._outputs)

    def lost_outputs(self, has_done_block: bool) -> list[int]:
        """Return the outputs whose array was deleted, replaced or emptied, or is not created."""

        def is_emptied(output: OutputPlan) -> bool:
            # `rm -r output/*` spares hidden files. Listing an object store would take minutes.
            may_be = has_done_block and not is_url(output.path)
            return may_be and not stored_level(self._plan, output, self.level).holds_data()

        return [
            self._plan.outputs.index(output)
            for output in self._outputs
            if not is_created(self._plan, output, self.level) or is_emptied(output)
        ]

    def missing(self, record: BlockRecord, thorough: bool) -> Flags | bool:
        if self.lost_outputs(True):
            return True
        missing = np.zeros(record.count, bool)
        if thorough or record.count <= MOST_BLOCKS_AT_A_GLANCE:
            written = record.read().written()
            for output in self._outputs:
                if not is_url(output.blocks_path):
                    chunks = Chunks(self._plan, output, self.level)
                    missing[chunks.blocks_lacking_files(written["block"], written["part"])] = True
        return missing

    def obstacle(self) -> Obstacle | None:
        for store in map(store_of, () if self.level else self._outputs):
            if name := store.edited_file():
                return Obstacle(f"{store.path}/{name}", "was edited", is_output=True)
        return None

    def remove_obstacle(self) -> None:
        for store in map(store_of, self._outputs):
            if name := store.edited_file():
                store.folder.delete(name)

    def prepare(self) -> None:
        for output in self._outputs:
            if not is_created(self._plan, output, self.level):
                create_again(self._plan, output, self.level)

    def arrays(self, index: int) -> list[Readable]:
        """Return the arrays at the time point of a block."""
        return self._opened(self._plan.blocks(self.level).time(index))

    def read_back(self, index: int) -> Iterator[tuple[int, int]]:
        for roi in self._plan.slabs(self._plan.grid(self.level).roi(index)):
            for array in self.arrays(index):
                yield from array.chunks.checksums(roi, array.read(roi)).items()


@dataclass(frozen=True, eq=False, kw_only=True)
class OutputStage(Stage[AnyPlan]):
    """A stage that writes one level of each output that has it. Level N is the stage `sN`."""

    product: Arrays

    @property
    def level(self) -> int:
        return self.product.level

    @functools.cached_property
    def reader(self) -> CheckedReader:
        """Reads its product for a stage that needs it."""
        return CheckedReader(self.plan, self.name, self.level)

    def slabs(self, index: int) -> list[Roi]:
        return self.plan.slabs(self.blocks.roi(index))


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
