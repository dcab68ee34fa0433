"""What every stage offers to the planner, the scheduler and the workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from funlib.geometry import Roi

from blockpredict.errors import StopRunError
from blockpredict.geometry.blocks import BlockGrid, Flags, Triple
from blockpredict.machine.devices import Slot
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.stages.product import Product
from blockpredict.volumes.sources import Sources

AnyPlan = TypeVar("AnyPlan", bound=Plan, covariant=True)


@dataclass(frozen=True)
class Need:
    """A stage that must be complete first, and which blocks are made from which of its blocks.

    `affects` maps its flags, with the axes t, z, y, x, to ours. An axis of length 1 stands for all.
    A stage that has blocks for each time point reads only the same time point.
    """

    stage: "Stage[Plan]"
    affects: Callable[[Flags], Flags]


def same_blocks(stage: "Stage[Plan]") -> Need:
    """Each block is made from the block in the same place."""
    return Need(stage, lambda cells: cells)


def coarser(stage: "Stage[Plan]", factors: Triple) -> Need:
    """Each block is made from so many blocks along z, y and x."""

    def affects(cells: Flags) -> Flags:
        for axis, factor in enumerate(factors, 1):
            cells = np.logical_or.reduceat(cells, np.arange(0, cells.shape[axis], factor), axis)
        return cells

    return Need(stage, affects)


def overlapping(stage: "Stage[Plan]", own: BlockGrid, context: int = 0) -> Need:
    """Each block of another grid is made from those that it overlaps, with `context` before it."""

    def affects(cells: Flags) -> Flags:
        sides = zip(own.shape, own.block_shape, stage.blocks.block_shape, strict=True)
        for axis, (length, side, theirs) in enumerate(sides, 1):
            begins = np.arange(0, length, side)
            first = np.maximum(begins - context, 0) // theirs
            last = (np.minimum(begins + side, length) - 1) // theirs
            cells = np.logical_or.reduceat(cells, first, axis) | cells.take(last, axis)
        return cells

    return Need(stage, affects)


def whole_volume(stage: "Stage[Plan]") -> Need:
    """Each block is made from all blocks of its time point."""
    return Need(stage, lambda cells: np.asarray(cells.any((1, 2, 3), keepdims=True)))


def everything(stage: "Stage[Plan]") -> Need:
    """Each block is made from all blocks of all time points."""
    return Need(stage, lambda cells: np.asarray(cells.any(keepdims=True)))


@dataclass(frozen=True)
class StageContext:
    """What a worker lends to a stage, which it opens for one time point."""

    time: int
    sources: Sources  # at that time point. They are opened on first use.
    slot: Slot
    note: Callable[[str], None]  # shows a message to the user
    outside: Callable[[], Flags]  # returns the blocks of a time point that the mask leaves out


@dataclass(frozen=True)
class Written:
    """What is recorded of a stored block: a checksum for each part, and the stage's `counters`."""

    checksums: Mapping[int, int] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)


class BlockProcessor(ABC):
    """A stage that is open in a worker. It reads, computes and writes one block at a time.

    `read` and `write` run on several I/O threads at once. An error fails the block, and a
    `StopRunError` stops the job.
    """

    device = "cpu"  # as `status` shows it
    device_type = "cpu"  # each has a rounding of its own
    # True: `compute` runs on the worker's one computing thread. False: on the I/O threads.
    computes_alone = False

    def read(self, index: int) -> Any:
        """Return the input of a block. By default, that is its number."""
        return index

    def compute(self, block: Any, before_pass: Callable[[int], None]) -> Any:
        """Return the result for what `read` returned.

        Long work calls `before_pass` with the number of passes to follow. It raises to cancel.
        It may store parts of the result as it goes, but no write may outlast an error.
        """
        return block

    @abstractmethod
    def write(self, index: int, result: Any) -> Written:
        """Store a result durably."""

    def device_fault(self, block: Any | None) -> str | None:
        """After an error: say why, if the device now fails on any input.

        `block` is set if the error came from `compute`.
        """
        return None

    def recovered_from(self, error: Exception) -> bool:
        """Whether the error's cause is fixed, so that it should not count against the block."""
        return False


class Guard(Protocol):
    """Watches a stage's counters in the scheduler, and says when the job must stop."""

    def after_block(self, index: int, counts: Mapping[str, int]) -> StopRunError | None:
        """Take note of a block that is done."""

    def check(self) -> StopRunError | None:
        """Judge all blocks that are done, in any session."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage(ABC, Generic[AnyPlan]):
    """One pass over a grid of blocks. Work that has no blocks is a stage of one block."""

    needs_gpu: ClassVar[bool] = False
    reads_input: ClassVar[bool] = False  # True: it is done again where the input or mask changes
    reads_measured: ClassVar[bool] = False  # the same for the config's `measured` volumes
    skips_masked: ClassVar[bool] = False  # True: its blocks are the plan's, less the masked ones
    # True: it has a block for each time point, made from tiles whose places depend on the voxels.
    samples_input: ClassVar[bool] = False
    revises_plan: ClassVar[bool] = False  # True: all later stages wait for its `revised_plan`

    plan: AnyPlan
    name: str  # its identity: in the run folder, in journals and in `status --json`
    title: str  # in `status`
    blocks: BlockGrid
    product: Product
    needs: tuple[Need, ...] = ()

    @abstractmethod
    def open(self, context: StageContext) -> BlockProcessor:
        """Load what the stage needs in a worker. It is called on the computing thread."""

    def reads(self, number: int) -> bool:
        """Whether its blocks are made from one of the inputs."""
        return self.reads_input

    def revised_plan(self) -> Plan:
        """Once it is complete, return the plan with the statistics that it has found."""
        return self.plan

    def stored_sample(self, time: int) -> str | None:
        """If it `samples_input`, return a hash of the tiles that a stored block was made from."""
        return None

    def present_sample(self, sources: Sources, time: int) -> str:
        """Return the same for the inputs and the mask as they are now."""
        return ""

    def input_region(self, block: Roi, time: int) -> Roi:
        """Return the first input's voxels on which a block depends, those of padding included."""
        return block + self.plan.corner

    def mask_region(self, block: Roi) -> Roi | None:
        """Return the output voxels whose mask a block depends on, or None if it uses no mask."""
        return block

    def masked(self, outside: Flags) -> Flags:
        """Return the blocks that are skipped, given those of the plan that the mask leaves out."""
        if self.skips_masked:
            return np.tile(outside, self.blocks.times)
        return np.zeros(len(self.blocks), bool)

    @property
    def level(self) -> int | None:
        """The level of the outputs that it writes, if any."""
        return None

    @property
    def counters(self) -> tuple[str, ...]:
        """The names of what it counts in each block. The counts are recorded."""
        return ()

    def guard(self, record: BlockRecord, masked: Flags) -> Guard | None:
        return None

    @property
    def block_bytes(self) -> int:
        """About how much memory a block takes in a worker, which holds it slab by slab."""
        return self.plan.block_bytes

    @property
    def working_bytes(self) -> int:
        """About how much more a worker needs for the one block that it is computing."""
        return 0

    def timeout_seconds(self) -> float:
        """How long a worker may hold a block."""
        return self.plan.config.blocks.timeout_seconds

    def describe_block(self, index: int) -> str:
        """Name a block and its place, for messages."""
        of_stage = f" of {self.title.lower()}" if self.needs and not self.reads_input else ""
        time = f"t {self.blocks.time(index)}, " if self.plan.time_points else ""
        return (
            f"block {index}{of_stage} ({time}{self.plan.describe_region(self.blocks.roi(index))})"
        )
