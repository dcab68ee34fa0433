"""Checking stored blocks against their recorded checksums, and against the model or the input."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from blockpredict.config import Config
from blockpredict.errors import RefusedError, ResumeError, VolumeError, describe
from blockpredict.jobs.planner import Planner
from blockpredict.jobs.redo import boxes_of
from blockpredict.jobs.stored import Stored
from blockpredict.machine.devices import usable_cores
from blockpredict.outputs.chunks import checksum
from blockpredict.outputs.lifecycle import announce_redo
from blockpredict.runfolder.checksums import Checksums, Recorded
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.marks import Marks
from blockpredict.storage.records import Record, read_record, write_record
from blockpredict.tasks.predict.comparison import Comparison
from blockpredict.tasks.segment.stages import Cut
from blockpredict.tools.sampling import device_here, plain_predictions
from blockpredict.volumes.sources import Sources

_READ_BYTES = 4e9


@dataclass(frozen=True)
class Finding:
    """A checked block, with what is wrong with it, if anything."""

    stage: int
    index: int
    damage: str | None


class _Damage(Record):
    """The stage and index of each block that was found damaged."""

    blocks: list[tuple[int, int]]


class Verifier:
    """Checks the stored blocks of one job."""

    def __init__(self, config: Config, sources: Sources) -> None:
        plan = Stored.read(config).own_plan(config)
        if plan is None:
            raise RefusedError(
                f"{config.run_folder} has no run that wrote {config.output[0].path}, so there is "
                "nothing to verify. Check output.path and run_dir."
            )
        self.plan, self._config, self._sources = plan, config, sources
        folder = RunFolder(config.run_folder)
        self.marks, self._checksums = Marks(folder, plan), Checksums(folder, plan)
        self._damage_file = folder.state(plan) / "damaged.json"
        try:
            readers = {stage.number: stage.stored_reader(folder) for stage in self.marks.stages}
        except ValueError as error:
            raise ResumeError(
                f"An array of the output can't be opened: {describe(error)}\n`run` makes it again."
            ) from error
        self._readers = {stage: read for stage, read in readers.items() if read}
        self.checked_stages = list(self._readers)

    def against_checksums(self) -> Iterator[Finding]:
        """Check every done block of every stage."""
        threads = int(min(max(_READ_BYTES / self.plan.block_bytes, 1), 2 * usable_cores()))
        for stage in self.checked_stages:
            indices = iter(self._done(stage))
            check = functools.partial(self._examine, self._checksums.read(stage), stage)
            with ThreadPoolExecutor(threads) as pool:
                while batch := list(itertools.islice(indices, 8 * threads)):
                    yield from pool.map(check, batch)

    def remember(self, findings: list[Finding]) -> None:
        """Keep what was found for a later `--repair`, unless the run folder is read-only."""
        blocks = sorted({*self.suspects(), *((f.stage, f.index) for f in findings)})
        with contextlib.suppress(OSError):
            write_record(self._damage_file, _Damage(blocks=blocks))

    def suspects(self) -> list[tuple[int, int]]:
        """The stage and index of each done block that an earlier `verify` found damaged."""
        damage = read_record(self._damage_file, _Damage)
        done = [self.marks.done(stage) for stage in range(len(self.marks.stages))]
        return [(stage, i) for stage, i in (damage.blocks if damage else ()) if done[stage][i]]

    def suspects_against_checksums(self) -> Iterator[Finding]:
        recorded = functools.cache(self._checksums.read)
        suspects = [(stage, i) for stage, i in self.suspects() if stage in self._readers]
        return (self._examine(recorded(stage), stage, i) for stage, i in suspects)

    def against_model(self, count: int, also: Collection[int] = ()) -> Iterator[Finding]:
        """Recompute a random sample of the done blocks of the model, and those in `also`."""
        from blockpredict.engine.agreement import tolerance  # torch takes seconds to import

        plan, device = self.plan, device_here(self._config.workers)
        Planner(self._config, self._sources).refuse_changes(plan)
        devices = {device, *self._checksums.devices()}
        relative = max(tolerance(plan.config.model.precision, used) for used in devices)
        sample = np.random.default_rng().permutation(self._done(0))[:count].tolist()
        recorded = self._checksums.read(0)
        points: dict[int, list[int]] = defaultdict(list)
        for index in dict.fromkeys([*also, *sample]):
            points[index // len(plan.grid())].append(index)
        for point, indices in points.items():
            now = plan.at(point)
            sources = self._sources
            if plan.time_points:
                sources = Sources(self._config)
                rows = zip(self._sources.inputs, plan.time_points[point].times, strict=True)
                sources.inputs = [volume.at_time(time) for volume, time in rows]
            with plain_predictions(now, sources, device) as predict:
                comparison = Comparison(now, predict, sources.mask_on(now), relative)
                for index in indices:
                    yield self._examine(recorded, 0, index, comparison)

    def against_input(self, count: int, also: Collection[int] = ()) -> Iterator[Finding]:
        """Check that a sample of a segmentation's blocks, and `also`, are of the present input."""
        from blockpredict.tasks.segment.block_input import read_block
        from blockpredict.tasks.segment.method import Method

        plan, cut, stage = self.plan, self.marks.stages[0], self.checked_stages[0]
        assert isinstance(cut, Cut)
        Planner(self._config, self._sources).refuse_changes(plan)
        files, method = cut.files(RunFolder(self._config.run_folder)), Method(plan)
        recorded, relabelled = self._checksums.read(stage), self.marks.done(stage)
        sample = np.random.default_rng().permutation(self._done(0))[:count].tolist()
        for index in dict.fromkeys([*also, *sample]):
            block = cut.grid.roi(index)
            try:
                given = read_block(
                    plan, self._sources, block, method.with_context(block, cut.context)
                )
            except Exception as error:  # each library has its own
                raise VolumeError(
                    f"The input of {cut.describe_block(index)} can't be read: {describe(error)}"
                ) from error
            if files.file(index).exists() and not files.has(index, given.digest()):
                yield Finding(0, index, "its pieces are damaged, or its input has changed since")
            elif relabelled[index]:
                yield self._examine(recorded, stage, index)

    def repair(self, findings: list[Finding]) -> None:
        """Mark damaged blocks as not done. The caller holds the locks."""
        # Jobs that have read the damage must redo it. Of a later stage's, they redo everything.
        damaged = np.full(self.marks.stages[0].count, any(finding.stage for finding in findings))
        damaged[[finding.index for finding in findings if finding.stage == 0]] = True
        boxes = boxes_of(self.plan, damaged)
        for output in self.plan.outputs:
            announce_redo(output, boxes)
        for stage in range(len(self.marks.stages)):
            flags = np.zeros(self.marks.stages[stage].count, bool)
            flags[[finding.index for finding in findings if finding.stage == stage]] = True
            self.marks.clear(stage, flags)
        self._damage_file.unlink(missing_ok=True)

    def _done(self, stage: int) -> list[int]:
        """Return the done blocks. Call it before reading checksums, which a live run adds to."""
        return [int(index) for index in np.flatnonzero(self.marks.done(stage))]

    def _examine(
        self, recorded: Recorded, stage: int, index: int, comparison: Comparison | None = None
    ) -> Finding:
        slabs, checksums = self._readers[stage](index), recorded.of(index)
        for number in itertools.count():
            try:
                roi, stored = next(slabs)
            except StopIteration:
                break
            except (ValueError, OSError) as error:
                return Finding(stage, index, f"it can't be read: {describe(error)}")
            if not checksums:
                return Finding(stage, index, "it has no recorded checksum")
            if checksum(stored, number) not in checksums:
                return Finding(stage, index, "a chunk was deleted or altered since it was written")
            if comparison and (difference := comparison.difference(roi, stored)):
                return Finding(stage, index, difference)
            del stored  # before the next slab needs the memory
        return Finding(stage, index, None)
