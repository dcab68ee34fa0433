"""What the blocks of a stage are made from: a hash of each input and of the mask, for each block.

Workers record these hashes, and the search for edits computes them again.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.config import VolumeConfig
from blockpredict.jobs.earlier_output import EarlierOutput
from blockpredict.plans import Plan, SourcePlan
from blockpredict.runfolder.block_record import MASK_PART, input_part
from blockpredict.stages.stage import Stage
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.volume import Volume

_MOST_HELD_BYTES = 128 << 20
_NOTHING = Roi((0, 0, 0), (0, 0, 0))


class BlockSource(ABC):
    """One input of a job, or its mask."""

    name: str  # in the run folder
    part: int  # of a block's record
    setting: VolumeConfig
    planned: SourcePlan
    volume: Volume

    @abstractmethod
    def times(self) -> Sequence[int]:
        """Return the volume's time point for each of the job's."""

    @abstractmethod
    def region(self, stage: Stage[Plan], block: Roi, time: int) -> Roi:
        """Return the volume's voxels on which a block depends."""

    @abstractmethod
    def digest(self, stage: Stage[Plan], index: int, is_skipped: bool = False) -> int:
        """Hash those voxels as they are now. A skipped block depends only on its own mask."""

    @abstractmethod
    def is_read_by(self, stage: Stage[Plan]) -> bool: ...

    @cached_property
    def earlier_outputs(self) -> dict[str, EarlierOutput]:
        """Those of its stored arrays that other jobs have written, by location."""
        parts = (part for part, _ in self.volume.stored_parts(self.volume.roi))
        return {p.info.location: found for p in parts if (found := EarlierOutput.of(p))}

    def refuse_lost_chunks(self) -> None:
        for earlier in self.earlier_outputs.values():
            earlier.refuse_if_files_are_lost()

    @contextmanager
    def reading(self, stage: Stage[Plan], index: int) -> Iterator[int]:
        """Yield a block's hash. Unless they are many, its voxels are held, and so read only once.

        The hash comes before any other read, so that an edit in between is found later.
        """
        time = stage.blocks.time(index)
        volume = self.volume.at_time(self.times()[time])
        parts = volume.stored_parts(self.region(stage, stage.blocks.roi(index), time))
        fits = sum(box.size * part.voxel_bytes for part, box in parts) <= _MOST_HELD_BYTES
        with ExitStack() as held:
            for part, box in parts:
                if earlier := self.earlier_outputs.get(part.info.location):
                    shape = (part.info.channels, *box.shape)
                    voxels = np.empty(shape, part.dtype) if fits else None
                    earlier.check(part, box, voxels)
                else:
                    voxels = part.read(box) if fits else None
                if voxels is not None:
                    held.enter_context(part.holding(box, voxels))
            yield self.digest(stage, index)


class InputOfBlocks(BlockSource):
    """One of the inputs."""

    def __init__(self, plan: Plan, sources: Sources, number: int) -> None:
        self.name, self.part, self.number = f"input{number}", input_part(number), number
        self.setting, self._pad = sources.config.input[number], plan.config.input[number].pad
        self.planned, self.volume = plan.inputs[number], sources.inputs[number]
        self._origin = Coordinate(plan.inputs[number].origin)
        self._times = [point.times[number] for point in plan.time_points] or [self.volume.time]

    def times(self) -> Sequence[int]:
        return self._times

    def is_read_by(self, stage: Stage[Plan]) -> bool:
        return stage.reads(self.number)

    def region(self, stage: Stage[Plan], block: Roi, time: int) -> Roi:
        return self.volume.unpadded(stage.input_region(block, time) + self._origin, self._pad)

    def digest(self, stage: Stage[Plan], index: int, is_skipped: bool = False) -> int:
        time = stage.blocks.time(index)
        region = self.region(stage, stage.blocks.roi(index), time)
        return self.volume.at_time(self._times[time]).digest(region)


class MaskOfBlocks(BlockSource):
    """The mask. Its hash is of which voxels are inside, whatever their values."""

    name, part = "mask", MASK_PART

    def __init__(self, plan: Plan, sources: Sources) -> None:
        volume = sources.planned_mask(plan)
        assert volume and plan.mask and sources.config.mask
        self.setting, self.planned, self.volume = sources.config.mask, plan.mask, volume
        self._plan, self._sources = plan, sources

    @cached_property
    def _mask(self) -> Mask:
        mask = self._sources.mask_on(self._plan)
        assert mask
        return mask

    def times(self) -> Sequence[int]:
        return [self.volume.time] * self._plan.time_count

    def is_read_by(self, stage: Stage[Plan]) -> bool:
        return stage.reads_input and stage.mask_region(stage.blocks.roi(0)) is not None

    def region(self, stage: Stage[Plan], block: Roi, time: int) -> Roi:
        return self._mask.voxels_under(self._output_voxels(stage, block))

    def digest(self, stage: Stage[Plan], index: int, is_skipped: bool = False) -> int:
        block = stage.blocks.roi(index)
        voxels = block + self._plan.corner if is_skipped else self._output_voxels(stage, block)
        return int(self._mask.block_digests(voxels, voxels.shape).item())

    def _output_voxels(self, stage: Stage[Plan], block: Roi) -> Roi:
        return (stage.mask_region(block) or _NOTHING) + self._plan.corner


def block_inputs(plan: Plan, sources: Sources) -> list[BlockSource]:
    """Return each input, and then the mask. It opens them."""
    inputs = (InputOfBlocks(plan, sources, number) for number in range(len(plan.inputs)))
    return [*inputs, *([MaskOfBlocks(plan, sources)] if plan.mask else [])]
