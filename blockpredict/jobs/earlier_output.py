"""Reading another job's output against that job's checksums, since a lost chunk reads as zeros."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
from funlib.geometry import Roi

from blockpredict.config import is_url
from blockpredict.errors import RefusedError, StopRunError, UnfinishedInputError
from blockpredict.geometry.blocks import slices_of
from blockpredict.jobs import migrations
from blockpredict.jobs.from_output import config_of_output
from blockpredict.jobs.stored import Stored
from blockpredict.outputs.chunks import Chunks
from blockpredict.outputs.existing import is_same_place
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord, Entries
from blockpredict.runfolder.folder import state_folder
from blockpredict.storage.locations import plain_location
from blockpredict.volumes.volume import StoredVolume

_READING_THREADS = 4


class EarlierOutput:
    """One level of an output of a finished job, with the record of its blocks."""

    def __init__(self, plan: Plan, output: int, level: int) -> None:
        self._plan, self._path = plan, plan.outputs[output].array_path(level)
        self._level = level
        self._chunks = Chunks(plan, plan.outputs[output], level)
        self._record = BlockRecord(state_folder(plan), f"s{level}", len(plan.blocks(level)))

    @classmethod
    def of(cls, volume: StoredVolume) -> "EarlierOutput | None":
        """Return None unless the volume is an output whose run folder is at hand."""
        info = volume.info
        if not (info.run_id and volume.is_written and info.axes_as_guessed):
            return None
        try:
            config = config_of_output(info.location)
            plan = Stored.read(config).surviving_plan(config)
        except RefusedError:
            return None
        if plan is None or plan.run_id != info.run_id:
            return None
        for number, output in enumerate(plan.outputs):
            for level in range(output.levels):
                places = (output.blocks_path, output.array_path(level))
                is_there = any(
                    is_same_place(plain_location(info.location), place) for place in places
                )
                if is_there and plan.levels[level].shape == info.shape:
                    return cls(plan, number, level)
        return None

    @cached_property
    def _entries(self) -> Entries:
        return self._record.read()

    def refuse_if_files_are_lost(self) -> None:
        written = self._entries.written()
        lost = migrations.lost_chunks(self._plan, self._level, self._record)
        if not is_url(self._path):
            lost[self._chunks.blocks_lacking_files(written["block"], written["part"])] = True
        if lost.any():
            raise UnfinishedInputError(
                f"{self._path} has lost chunks in {np.count_nonzero(lost):,} block(s). Run the job "
                "that wrote it, which makes them again."
            )

    def check(self, volume: StoredVolume, roi: Roi, voxels: np.ndarray | None) -> None:
        """Check each chunk that meets a box, and copy the box into `voxels`."""
        whole, entries = volume.with_all_channels(), self._entries

        def check_chunk(chunk: Roi) -> None:
            block, part = self._chunks.place(chunk, volume.time)
            values, recorded = whole.read(chunk), entries.checksums(block).get(part)
            if recorded and self._chunks.checksums(chunk, values)[part] not in recorded:
                raise StopRunError(
                    f"{self._path} has a lost or altered chunk, at "
                    f"{self._plan.describe_region(chunk)}. `verify --all --repair` and then `run` "
                    "on the job that wrote it make that again."
                )
            if voxels is not None:
                shared = chunk.intersect(roi)
                own = volume.own_channels(values[:, *slices_of(shared, chunk)])
                voxels[:, *slices_of(shared, roi)] = own

        with ThreadPoolExecutor(_READING_THREADS) as pool:
            list(pool.map(check_chunk, self._chunks.meeting(roi)))
