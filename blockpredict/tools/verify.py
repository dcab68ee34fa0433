"""Checking stored blocks against their recorded checksums, and against the model or the input."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from blockpredict.errors import RefusedError, VolumeError, describe
from blockpredict.geometry.blocks import Flags
from blockpredict.jobs import migrations
from blockpredict.jobs.block_inputs import BlockSource, block_inputs
from blockpredict.jobs.chain import config_of
from blockpredict.jobs.changes import Changes
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.outlook import ChangesOfJobs
from blockpredict.jobs.preparing import discard
from blockpredict.jobs.stored import Stored
from blockpredict.machine.devices import usable_cores
from blockpredict.runfolder.block_record import UNKNOWN, Hashes
from blockpredict.runfolder.folder import RunFolder, state_folder
from blockpredict.runfolder.locks import holding_locks
from blockpredict.storage.records import Record, read_record, write_record
from blockpredict.tasks.task import record_of, task_named
from blockpredict.tools.status import remedy
from blockpredict.volumes.sources import Sources

Finding = tuple[str, int, str | None]  # a block's stage and index, and its damage if it has any
_READ_BYTES = 4e9
_MOST_SHOWN = 50


@dataclass(frozen=True)
class Checks:
    """What `verify` is asked to do."""

    sample: int  # the number of blocks to compute again
    every_block: bool  # against its checksums
    repair: bool
    # Passes on the findings, of which it is told the number, and may show their progress.
    track: Callable[[Iterable[Finding], int], Iterable[Finding]] = lambda findings, _: findings


@dataclass(frozen=True)
class Verdict:
    """Whether a job is complete, up to date and undamaged, with labelled rows of what was found."""

    is_whole: bool
    text: str
    rows: Sequence[tuple[str, str]] = ()


class _Suspects(Record):
    """The blocks of each stage that an earlier `verify` found damaged."""

    blocks: dict[str, list[int]]


def verify_job(jobs: Jobs, job: Job, search: ChangesOfJobs, checks: Checks) -> Verdict:
    """Check one job. Refuses if none of the checks that were asked for can be made."""
    config = job.config
    absent = RefusedError(
        f"{config.run_folder} has no run that wrote {config.output[0].path}, so there is "
        "nothing to verify. Check output.path and run_dir."
    )
    if Stored.read(config).surviving_plan(config) is None:
        raise absent
    with holding_locks(config) if checks.repair else contextlib.nullcontext():
        if (changes := search.of(job)) is None:
            raise absent
        settings = [change for change in changes.found if change.kind == "settings"]
        if settings and not checks.every_block:
            raise changes.refusal(settings)
        if Stored.read(config).own_plan(config) is None:
            rows = [("Damaged", change.cause) for change in changes.found]
            return Verdict(False, "An output is missing. `run` makes it again.", rows)
        verifier = _Verifier(changes, checks)
        verifier.check(lambda: jobs.sources(job, config_of(jobs, job)))
        return verifier.conclude()


@dataclass
class _Verifier:
    """Gathers the damaged blocks of one job. Lost blocks are among them from the start."""

    changes: Changes
    checks: Checks
    rows: list[tuple[str, str]] = field(default_factory=list)
    damage: list[Finding] = field(default_factory=list)  # the first few
    has_sampled: bool = False

    def __post_init__(self) -> None:
        record = self._record = self.changes.record
        self._plan = record.plan.model_copy(update={"state_view": None})
        self._suspects_file = state_folder(self._plan) / "damaged.json"
        # The marks come first, since a live run adds a block's entries before its mark.
        self._done = {name: record.done(name) for name in record.stages}
        self._entries = functools.cache(lambda stage: record.of[stage].read())
        self._damaged = {name: np.zeros_like(done) for name, done in self._done.items()}
        for change in self.changes.found:
            for stage, flags in (change.blocks or {}).items() if change.kind == "lost" else ():
                for index in np.flatnonzero(flags)[:_MOST_SHOWN].tolist():
                    self._add(stage, index, "a file of it was deleted")
                self._damaged[stage] |= flags

    def check(self, open_sources: Callable[[], Sources]) -> None:
        checks, suspects = self.checks, self._suspects() if self.checks.repair else {}
        if checks.every_block or suspects:
            chosen = self._with_checksums(self._done if checks.every_block else suspects)
            total = sum(len(blocks) for blocks in chosen.values())
            self._collect(self._against_checksums(chosen), total, "their checksums")
        if self.changes.is_stale:  # its blocks would differ, and that is no damage
            return
        main, source = self._record.main.name, task_named(self._plan.task).recheck_source
        sound = self._done[main] & ~self._damaged[main]
        sample = np.random.default_rng().permutation(np.flatnonzero(sound))[: checks.sample]
        blocks = sorted({*sample.tolist(), *np.flatnonzero(sound & suspects.get(main, False))})
        if not (checks.sample or blocks):
            return
        try:
            for reason in self.changes.unchecked:
                raise RefusedError(reason)
            with contextlib.closing(open_sources()) as sources:
                self._collect(self._recheck(sources, list(map(int, blocks))), len(blocks), source)
            self.has_sampled = True
        except RefusedError as error:
            if not (checks.every_block or self.damage):
                raise
            self.rows.append(("Warning", f"No block was checked against {source}. {error}"))

    def conclude(self) -> Verdict:
        """Repair or remember the damage, and say what was found."""
        record, changes = self._record, self.changes
        stale = [change for change in changes.found if change.kind != "lost"]
        rows = self.rows + [("Changed", change.cause) for change in stale]
        count = sum(int(flags.sum()) for flags in self._damaged.values())
        for stage, index, why in sorted(self.damage):
            rows.append(("Damaged", f"{record.stages[stage].describe_block(index)}: {why}"))
        if count > len(self.damage):
            rows.append(("Damaged", f"and {count - len(self.damage):,} more"))
        if count and self.checks.repair:
            self._repair()
            text = f"{count:,} damaged block(s) are marked as not done. `run` redoes them."
        elif count:
            self._remember()
            text = f"{count:,} block(s) are damaged. Verify with --all --repair, then `run`."
        elif stale:
            text = f"The output is out of date. {remedy(stale)}"
        elif not changes.is_complete:
            left = sum(int(record.left(name).sum()) for name in record.stages)
            text = f"No damage was found, but the run is incomplete: {left:,} block(s) are left."
        else:
            how = "" if self.has_sampled else ", by checksums alone"
            return Verdict(True, f"No damage was found{how}.", rows)
        return Verdict(False, text, rows)

    def _add(self, stage: str, index: int, damage: str) -> None:
        if len(self.damage) < _MOST_SHOWN and not self._damaged[stage][index]:
            self.damage.append((stage, index, damage))
        self._damaged[stage][index] = True

    def _collect(self, findings: Iterable[Finding], total: int, against: str) -> None:
        for stage, index, damage in self.checks.track(findings, total):
            if damage:
                self._add(stage, index, damage)
        self.rows.append(("Checked", f"{total:,} block(s) against {against}"))

    def _with_checksums(self, blocks: dict[str, Flags]) -> dict[str, list[int]]:
        """Return those of the blocks that have checksums, and are not yet known to be damaged."""
        return {
            name: np.flatnonzero(flags & ~self._damaged[name]).tolist()
            for name, flags in blocks.items()
            if self._record.stages[name].product.has_checksums
        }

    def _against_checksums(self, blocks: dict[str, list[int]]) -> Iterator[Finding]:
        for name, indices in blocks.items():
            stage, pending = self._record.stages[name], iter(indices)
            check = functools.partial(migrations.damage, stage, entries=self._entries(name))
            threads = int(np.clip(_READ_BYTES / max(stage.block_bytes, 1), 1, 2 * usable_cores()))
            with ThreadPoolExecutor(threads) as pool:
                while batch := list(itertools.islice(pending, 8 * threads)):
                    yield from zip(itertools.repeat(name), batch, pool.map(check, batch))

    def _recheck(self, sources: Sources, blocks: list[int]) -> Iterator[Finding]:
        """Compare blocks with their checksums, with the present input, and then as the task can."""
        plan, main, finest = self._record.plan, self._record.main, self._record.stages["s0"]
        made_from = {
            source: self._entries(main.name).made_from(source.part)
            for source in block_inputs(plan, sources)
            if source.is_read_by(main)
        }
        sound = []
        for index in blocks:
            is_stored = self._done[finest.name][index] and not self._damaged[finest.name][index]
            if is_stored and (damage := migrations.damage(finest, index, self._entries("s0"))):
                yield finest.name, index, damage
            elif damage := self._other_input(index, made_from):
                yield main.name, index, damage
            else:
                sound.append(index)
        devices = self._record.of[main.name].devices()
        found = task_named(plan.task).recheck(plan, sources, sound, devices)
        yield from zip(itertools.repeat(main.name), sound, found)

    def _other_input(self, index: int, made_from: dict[BlockSource, Hashes]) -> str | None:
        """Find an edit that the times of files do not show, as in an object store."""
        main = self._record.main
        for source, hashes in made_from.items():
            try:
                if hashes[index] != UNKNOWN and int(hashes[index]) != source.digest(main, index):
                    return f"its {source.volume.key} has changed since"
            except Exception as error:  # each library has its own
                raise VolumeError(
                    f"The input of {main.describe_block(index)} can't be read: {describe(error)}"
                ) from error
        return None

    def _suspects(self) -> dict[str, Flags]:
        known = read_record(self._suspects_file, _Suspects)
        return {
            name: done & np.isin(np.arange(len(done)), known.blocks[name])
            for name, done in self._done.items()
            if known and known.blocks.get(name)
        }

    def _remember(self) -> None:
        """Keep what was found for a later `--repair`, unless the run folder is read-only."""
        earlier = self._suspects()
        blocks = {
            name: np.flatnonzero(flags | earlier.get(name, False)).tolist()
            for name, flags in self._damaged.items()
        }
        with contextlib.suppress(OSError):
            write_record(self._suspects_file, _Suspects(blocks=blocks))

    def _repair(self) -> None:
        migrations.upgrade(RunFolder(self._plan.config.run_folder))
        discard(record_of(self._plan), self._damaged)
        self._suspects_file.unlink(missing_ok=True)
