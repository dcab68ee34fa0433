"""What every kind of stage offers to the planner, the scheduler and the workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.geometry.blocks import BlockGrid, Flags
from blockpredict.machine.devices import Slot
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.volumes.sources import Sources

# Yields the place and the stored values of each slab of a block, as its checksum was taken of them.
StoredReader = Callable[[int], Iterator[tuple[Roi, Sequence[NDArray[Any]]]]]


@dataclass(frozen=True)
class StageContext:
    """What a worker lends to a stage."""

    folder: RunFolder
    slot: Slot
    note: Callable[[str], None]  # shows a message to the user
    sources: Sources | None = None  # those of planning, if that happened in this process
    kept: dict[str, Any] = field(default_factory=dict)  # outlives the stage, as a loaded model does


class BlockProcessor(ABC):
    """A stage that is open in a worker. It reads, computes and writes one block at a time.

    `read` and `write` run on several I/O threads at once. An error fails the block, and a
    `StopRunError` stops the job.
    """

    device = "cpu"  # as `status` shows it
    # True: `compute` runs on the worker's one computing thread. False: on the I/O threads.
    computes_alone = False

    @abstractmethod
    def read(self, index: int) -> Any:
        """Return the input of a block."""

    def compute(self, block: Any, before_pass: Callable[[int], None]) -> Any:
        """Return the result for what `read` returned.

        Long work calls `before_pass` with the number of passes to follow. It raises to cancel.
        It may store parts of the result as it goes, but no write may outlast an error.
        """
        return block

    @abstractmethod
    def write(self, index: int, result: Any) -> list[int]:
        """Store a result durably. Return how many values were clipped in each output, or []."""

    def device_fault(self, block: Any | None) -> str | None:
        """After an error: say why, if the device now fails on any input.

        `block` is set if the error came from `compute`.
        """
        return None

    def recovered_from(self, error: Exception) -> bool:
        """Whether the error's cause is fixed, so that it should not count against the block."""
        return False

    def close(self) -> None:  # noqa: B027 (optional)
        """Release files and memory."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage(ABC):
    """One pass over a grid of blocks. A step that has no blocks is a stage of one block."""

    needs_gpu: ClassVar[bool] = False
    follows_mask: ClassVar[bool] = False  # it skips the same blocks as the first stage

    plan: Plan
    number: int  # its position among the job's stages
    name: str  # of its files in the run folder, and in `status --json`
    title: str  # in `status`
    grid: BlockGrid
    needs: "Stage | None" = None  # it starts once that stage is complete

    @classmethod
    @abstractmethod
    def planned(cls, plan: Plan, earlier: Sequence["Stage"]) -> Sequence["Stage"]:
        """Return the stages of this kind that the plan calls for, numbered after `earlier`."""

    @abstractmethod
    def open(self, context: StageContext) -> BlockProcessor:
        """Load what the stage needs in a worker. It is called on the computing thread."""

    @property
    def count(self) -> int:
        """The number of blocks: those of the grid, for one time point after another."""
        return len(self.grid) * self.plan.time_count

    def at(self, point: int) -> Self:
        """Return the stage for one time point. A processor only ever sees such a stage."""
        return replace(self, plan=self.plan.at(point))

    def made_from(self, flags: Flags) -> Flags:
        """Return the blocks that depend on any of these blocks of `needs`. By default, all."""
        return np.full(len(self.grid), flags.any())

    def blocks_seeing(self, roi: Roi) -> Flags:
        """Return the blocks that depend on these voxels of the first input. By default, all."""
        return np.ones(len(self.grid), bool)

    def blocks_seeing_mask(self, flags: Flags) -> Flags:
        """Return the blocks that depend on the mask under these. By default, the same."""
        return flags

    def missing_sources(self, folder: RunFolder) -> "list[tuple[Stage, Flags]]":
        """Return earlier stages whose files it reads, each with the blocks that lack theirs."""
        return []

    def fingerprint(self) -> dict[str, Any]:
        """Return the named values, beyond the config, that must not change for a resume."""
        return {}

    def is_intact(self, folder: RunFolder) -> bool:
        """Whether what it stored outside the output arrays is still there. Ask once it is done."""
        return True

    def prepare(self, folder: RunFolder) -> None:  # noqa: B027 (optional)
        """Before a run that has blocks of it left: remove what would pass for its result."""

    def stored_reader(self, folder: RunFolder) -> StoredReader | None:
        """Return a reader for `verify`, if the stage records checksums."""
        return None

    @property
    def block_bytes(self) -> int:
        """About how much memory a block takes in a worker, which holds it slab by slab."""
        return self.plan.block_bytes + self.plan.block_input_bytes

    def timeout_seconds(self) -> float:
        """How long a worker may hold a block."""
        return self.plan.config.blocks.timeout_seconds

    def describe_block(self, index: int) -> str:
        """Name a block and its place, for messages."""
        point, own = divmod(index, len(self.grid))
        of_stage = f" of {self.title.lower()}" if self.needs else ""
        point += self.plan.point
        time = f"t {point}, " if self.plan.time_points else ""
        place = self.plan.describe_region(self.grid.roi(own))
        return f"block {point * len(self.grid) + own}{of_stage} ({time}{place})"
