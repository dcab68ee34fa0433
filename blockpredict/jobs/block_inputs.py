"""What the blocks of a stage are made from: a hash of each input and of the mask, for each block.

Workers record these hashes, and the search for edits computes them again.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.config import VolumeConfig
from blockpredict.geometry.volume_info import Box, VolumeInfo
from blockpredict.jobs.earlier_output import EarlierOutput
from blockpredict.jobs.settings import place_and_type, short_hash
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import MASK_PART, input_part
from blockpredict.stages.stage import Stage
from blockpredict.storage.records import Record, read_record, write_record
from blockpredict.volumes.mask import Mask
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.volume import Volume

_MOST_HELD_BYTES = 128 << 20
_NOTHING = Roi((0, 0, 0), (0, 0, 0))


class BlockSource(ABC):
    """One input of a job, its mask, or a volume that it measures."""

    name: str  # in the run folder
    part: int  # of a block's record
    setting: VolumeConfig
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

    def store_state(self, folder: Path) -> None:  # noqa: B027 (optional)
        """Record what the volume is now, if the plan does not."""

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
        self.volume = sources.inputs[number]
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
        self.setting, self.volume = sources.config.mask, volume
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


class _State(Record):
    """What a measured volume was when the done blocks were last compared with it."""

    reading: str  # a hash of its keys and its place
    run_id: str | None
    redone: tuple[Box, ...]


class MeasuredOfBlocks(BlockSource):
    """A measured volume. It is no part of the plan, since a resume may change it."""

    def __init__(self, plan: Plan, sources: Sources, number: int, key: str) -> None:
        self.name, self.part = f"measured{number}", input_part(len(plan.inputs) + number)
        self.setting, self._measured = sources.config.measured[key], sources.measured(key)
        self.volume, self._corner = self._measured.volume, plan.corner
        self.notes = self._measured.check(Roi(plan.corner, plan.shape))

    def times(self) -> Sequence[int]:
        return self._measured.times

    def is_read_by(self, stage: Stage[Plan]) -> bool:
        return stage.reads_measured

    def region(self, stage: Stage[Plan], block: Roi, time: int) -> Roi:
        return self._measured.voxels_under(block + self._corner)

    def digest(self, stage: Stage[Plan], index: int, is_skipped: bool = False) -> int:
        block, time = stage.blocks.roi(index) + self._corner, stage.blocks.time(index)
        return self._measured.digest(block, time)

    def _state(self) -> _State:
        info, keys = self.volume.info, self.setting.model_dump(exclude={"assume_unchanged"})
        reading = short_hash((keys, place_and_type(info), list(self.times())))
        return _State(reading=reading, run_id=info.run_id, redone=info.redone)

    def store_state(self, folder: Path) -> None:
        write_record(folder / f"{self.name}.json", self._state(), durable=True)

    def as_it_was(self, folder: Path) -> VolumeInfo | None:
        """Return None if the done blocks may be of another volume, or another place."""
        was = read_record(folder / f"{self.name}.json", _State)
        if was is None or was.reading != self._state().reading:
            return None
        return self.volume.info.model_copy(update={"run_id": was.run_id, "redone": was.redone})


def measured_inputs(plan: Plan, sources: Sources) -> list[MeasuredOfBlocks]:
    """Open the config's `measured` volumes, and refuse one that does not fit."""
    return [MeasuredOfBlocks(plan, sources, *each) for each in enumerate(sources.config.measured)]


def block_inputs(plan: Plan, sources: Sources) -> list[BlockSource]:
    """Return each input, and then the mask. It opens them."""
    inputs = (InputOfBlocks(plan, sources, number) for number in range(len(plan.inputs)))
    return [*inputs, *([MaskOfBlocks(plan, sources)] if plan.mask else [])]
