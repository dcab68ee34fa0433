"""The one answer to "what has changed since these blocks were made?" Nothing here writes.

`run`, `plan`, `status`, `verify` and `score` all ask `find_changes`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from funlib.geometry import Coordinate, Roi

from blockpredict.config.credentials import without_credentials
from blockpredict.errors import RefusedError, ResumeError, UnfinishedInputError
from blockpredict.geometry.blocks import Flags
from blockpredict.jobs import migrations
from blockpredict.jobs.block_inputs import MeasuredOfBlocks, block_inputs, measured_inputs
from blockpredict.jobs.drafts import Drafts, statistics_hashes
from blockpredict.jobs.edits import Edits, Pace, WatchedVolume
from blockpredict.jobs.effort import Effort
from blockpredict.jobs.pending_redo import with_pending_redo
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.jobs.settings import differences, is_plainly_unchanged, place_and_type
from blockpredict.jobs.stored import Stored
from blockpredict.plans import Plan, SourcePlan
from blockpredict.runfolder.block_record import MASK_PART
from blockpredict.stages.job_record import BlockSet, JobRecord
from blockpredict.stages.stage import Stage
from blockpredict.tasks.task import record_of
from blockpredict.volumes.resampled import changed_with_given
from blockpredict.volumes.sources import recipe_in
from blockpredict.volumes.turned import TURNED
from blockpredict.volumes.volume import Volume

_MOST_SHOWN = 8
_NEW_STATISTICS = "the input's statistics have changed, and every block is made from them"
_NEW_SAMPLE = "the calibration's sample tiles have changed, and every block is made from them"


@dataclass(frozen=True)
class Change:
    """One reason why stored blocks are not what a run would make now."""

    kind: Literal[
        "settings", "input", "mask", "measured", "earlier step", "lost", "release", "no blocks"
    ]
    cause: str
    blocks: BlockSet | None = None  # None: the run can't go on
    is_accepted: bool = False  # `run` does these blocks again, and does not refuse


@dataclass
class Changes:
    """What has changed about a started job."""

    record: JobRecord  # of the stored plan, at the present paths and with present statistics
    is_finished: bool  # whether the outputs say so; a run can be stopped after its last block
    found: list[Change] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # says what could not be compared
    searches: list[tuple[WatchedVolume, Edits]] = field(default_factory=list)

    @property
    def plan(self) -> Plan:
        return self.record.plan

    @property
    def is_stale(self) -> bool:
        """Whether stored blocks are of other settings or inputs than the present ones."""
        return any(change.kind != "lost" for change in self.found)

    @property
    def has_stale_voxels(self) -> bool:
        """Whether more is stale than what was measured."""
        return any(change.kind not in ("lost", "measured") for change in self.found)

    @property
    def is_complete(self) -> bool:
        return self.is_finished and not self.found and self.record.is_complete()

    @property
    def unaccepted(self) -> list[Change]:
        return [change for change in self.found if not change.is_accepted]

    def to_do_again(self) -> dict[str, Flags]:
        """Return the blocks that the changes touch, with all that was made from them."""
        return self.record.with_dependents(*(change.blocks or {} for change in self.found))

    def refusal(self, changes: list[Change]) -> ResumeError:
        """Return the error that names some of the changes, and says what to do."""
        if changes[0].kind == "release":
            return ResumeError(changes[0].cause)
        folder = self.plan.config.run_folder
        causes = "".join(f"  {change.cause}\n" for change in changes[:_MOST_SHOWN])
        if any(change.kind == "no blocks" for change in changes):
            has_extras = any(output.extras for output in self.plan.config.output)
            return ResumeError(
                f"{self.plan.outputs[0].path} is not what this job makes now:\n{causes}"
                "Undo the change, give another output path, or replace the output with --overwrite."
                + "\nA job with `method: labels` makes a table or meshes from it."
                * has_extras
            )
        if any(change.kind == "settings" for change in changes):
            return ResumeError(
                f"The run in {folder} was started with other settings:\n{causes}Restore them to "
                "resume, give another output path, or replace the output with --overwrite."
            )
        word = "mask" if all(change.kind == "mask" for change in changes) else "changed"
        return ResumeError(
            f"The run in {folder} has blocks that are out of date:\n{causes}`run --redo {word}` "
            "does those again. Or restore the files, or replace the output with --overwrite."
        )


def find_changes(
    stored: Stored, plan: Plan, drafts: Drafts, effort: Effort, redo: Redo = NO_REDO
) -> Changes:
    """Compare a started job with its config, model, inputs and outputs as they are now.

    `plan` is the stored one, at the present paths of its outputs.
    """
    changes = Changes(record_of(plan), stored.is_finished)
    try:
        changes.found += settings_changes(stored, drafts, effort)
        if not changes.found:
            changes.record = record_of(_resumed(plan, drafts, effort))
            _Search(changes, plan, drafts, effort, with_pending_redo(plan, redo)).run()
    except RefusedError as error:
        if not effort.is_lenient:
            raise
        if isinstance(error, UnfinishedInputError):
            changes.found.append(Change("earlier step", str(error)))
        else:
            changes.unchecked.append(f"It can't be checked for changes: {error}")
    accepted = [change.blocks for change in changes.found if change.blocks]
    changes.found += lost_blocks(changes.record, effort, *accepted)
    if not changes.unaccepted:
        _add_revision(changes)
        _add_ruling(changes, plan, None if effort.is_lenient else drafts)
    if stored.remains and stored.has_nothing_to_resume and not changes.is_complete:
        cause = "its blocks were deleted, so no part of it can be done again"
        changes.found.append(Change("no blocks", cause))
    return changes


def _add_revision(changes: Changes) -> None:
    """Take the statistics that workers had found when the run was killed, unless they are stale."""
    record, again = changes.record, changes.to_do_again()
    if any(stage.revises_plan and again[name].any() for name, stage in record.stages.items()):
        return
    if revision := record.revision():
        plan, blocks = revision
        changes.record = record_of(plan)
        if any((flags & record.done(name)).any() for name, flags in blocks.items()):
            changes.found.append(Change("input", _NEW_STATISTICS, blocks, is_accepted=True))


def _add_ruling(changes: Changes, old: Plan, drafts: Drafts | None) -> None:
    """Add what follows where this release defines blocks otherwise than the one that made them."""
    plan, cause, blocks = migrations.ruling(
        old,
        changes.record,
        drafts,
        changes.is_finished,
        changes.has_stale_voxels,
        changes.to_do_again,
    )
    if plan is not changes.plan:
        changes.record = record_of(plan)
    if cause:
        changes.found.append(Change("release", cause, blocks, is_accepted=blocks is not None))


def settings_changes(stored: Stored, drafts: Drafts, effort: Effort) -> list[Change]:
    """Return how the config, the model and the volumes' metadata differ from the stored plan's."""
    old = stored.plan
    assert old
    if _needs_no_draft(old, drafts, effort):
        return []
    old = migrations.with_present_digest(old, drafts)
    draft = drafts.for_resuming(old)
    # An adopted array may have another format than a new one would get.
    outputs = [
        new if asked.zarr_format else new.model_copy(update={"zarr_format": was.zarr_format})
        for asked, new, was in zip(drafts.config.output, draft.outputs, old.outputs, strict=False)
    ]
    draft = draft.model_copy(update={"outputs": (*outputs, *draft.outputs[len(outputs) :])})
    old = migrations.as_read_now(old, draft, drafts, effort.seconds)
    if causes := differences(old, draft):
        causes += migrations.hints(old, draft, drafts, causes)
    return [Change("settings", cause) for cause in causes]


def lost_blocks(record: JobRecord, effort: Effort, *also_left: BlockSet) -> list[Change]:
    """Return the done blocks that are gone. Scratch files count only if a block left needs them."""
    found: list[Change] = []
    last_first = [*record.stages.values()][::-1]
    for stage in sorted(last_first, key=lambda stage: stage.product.is_scratch):
        done = record.done(stage.name)
        lost = [change.blocks or {} for change in found]
        if stage.product.is_scratch and done.any():
            done &= record.needed(stage.name, *also_left, *lost)
        if not done.any():
            continue
        gone = done & stage.product.missing(own := record.of[stage.name], effort.is_thorough)
        if stage.level is not None:
            gone |= migrations.lost_chunks(record.plan, stage.level, own, effort.seconds)
        if gone.any():
            cause = f"{stage.product.path} has lost {np.count_nonzero(gone):,} block(s)"
            found.append(Change("lost", cause, {stage.name: gone}, is_accepted=True))
    return found


def _needs_no_draft(old: Plan, drafts: Drafts, effort: Effort) -> bool:
    """Whether it is plain, without loading the model, that the settings are unchanged."""
    if not (effort.is_lenient and is_plainly_unchanged(old, drafts.config)):
        return False
    volumes = zip([*drafts.sources.inputs, drafts.sources.mask], _sources_of(old), strict=True)
    return all(place_and_type(v.info) == place_and_type(s.info) for v, s in volumes if v and s)


def _resumed(plan: Plan, drafts: Drafts, effort: Effort) -> Plan:
    """Return the stored plan with the present config, and the volumes where they are now."""
    if _needs_no_draft(plan, drafts, effort):
        return plan
    plan = migrations.with_present_digest(plan, drafts)
    draft = drafts.for_resuming(plan)
    inputs = tuple(
        new.model_copy(update={"normalization": old.normalization})
        for old, new in zip(plan.inputs, draft.inputs, strict=True)
    )
    fresh = {name: getattr(draft, name) for name in ("config", "config_hash", "code", "mask")}
    return migrations.to_go_on_with(plan, plan.model_copy(update=fresh | {"inputs": inputs}))


def _sources_of(plan: Plan) -> list[SourcePlan | None]:
    return [*plan.inputs, plan.mask]


class _Search:
    """Adds the edits of a job's volumes to its changes."""

    def __init__(
        self, changes: Changes, old: Plan, drafts: Drafts, effort: Effort, redo: Redo
    ) -> None:
        self._changes, self._old, self._drafts = changes, old, drafts
        self._effort, self._redo = effort, redo
        self._pace, self._asked = Pace(drafts.report, effort.seconds), redo.regions(changes.plan)
        # A region that is named by hand keeps the statistics, or all would be done again.
        self._may_keep = bool(self._asked) and not redo.changed
        self._follows: list[bool] = []  # for each input that was touched
        self._mask_follows: list[bool] = []  # the same for the mask

    def run(self) -> None:
        changes = self._changes
        sources = block_inputs(changes.plan, self._drafts.sources)
        for number, (source, was) in enumerate(zip(sources, _sources_of(self._old), strict=False)):
            assert was
            changes.found += self._of_volume(
                WatchedVolume(source, changes.record, self._pace), was, number
            )
        for measured in measured_inputs(changes.plan, self._drafts.sources):
            changes.found += self._of_measured(measured)
        is_doubted = self._follows or (self._asked and changes.plan.crops_by_statistics)
        if is_doubted and changes.plan.statistics(0) and not changes.plan.censuses:
            self._compare_statistics()
        is_touched = self._follows or self._mask_follows or self._redo.changed
        if is_touched and all(source.volume.is_written for source in sources):
            for stage in changes.record.stages.values():
                if stage.samples_input:
                    self._compare_samples(stage)

    def _of_volume(self, watched: WatchedVolume, was: SourcePlan, number: int) -> Iterator[Change]:
        source, changes, redo = watched.source, self._changes, self._redo
        is_mask = source.part == MASK_PART
        location = without_credentials(source.volume.info.location)
        is_asked = redo.changed or (redo.mask and is_mask)
        follows = _follows(was, source.volume)
        kind: Literal["input", "mask"] = "mask" if is_mask else "input"
        if not source.volume.is_written:
            if follows or is_asked:
                changes.unchecked.append(f"It is done again where {location} turns out otherwise.")
            else:
                yield Change("earlier step", f"{location} is to be made anew, with other settings")
            return
        origin = Coordinate((0, 0, 0) if is_mask else changes.plan.inputs[number].origin)
        asked = [] if is_mask else [region + origin for region in self._asked]
        asked += [copy for region in asked for copy in source.volume.copies_of(region)]
        replaced = [] if is_mask else _newly_replaced(self._old, changes.plan, number)
        edits = watched.search(
            was.info, replaced, changes.is_finished, is_asked, self._effort, asked
        )
        if edits.is_touched:
            source.refuse_lost_chunks()
        changes.searches.append((watched, edits))
        if edits.is_touched:
            (self._mask_follows if is_mask else self._follows).append(follows)
        if redo.changed and any(flags.any() for flags, _ in edits.first_hashes.values()):
            changes.unchecked += migrations.limits_of_sample(changes.plan, source.volume)
        if edits.unread:
            changes.unchecked.append(
                f"{location} may have changed. `run` searches {edits.unread:,} more block(s) of it."
            )
        by_hand = watched.blocks_reaching([(None, box) for box in asked]) if asked else {}
        if by_hand:
            yield Change(kind, f"--redo names a region of {location}", by_hand, is_accepted=True)
        blocks = {
            name: flags & ~by_hand.get(name, np.False_) for name, flags in edits.blocks.items()
        }
        if first := next((name for name, flags in blocks.items() if flags.any()), None):
            flags = blocks[first]
            what = (
                "the mask has changed in"
                if is_mask
                else f"the voxels of {location} have changed under"
            )
            where = changes.record.stages[first].describe_block(int(flags.argmax()))
            cause = f"{what} {np.count_nonzero(flags):,} block(s), first in {where}"
            yield Change(kind, cause, blocks, follows or is_asked)

    def _of_measured(self, source: MeasuredOfBlocks) -> Iterator[Change]:
        """What is measured follows an edit unasked, since that costs little and no voxel."""
        changes, volume, record = self._changes, source.volume, self._changes.record
        location = without_credentials(volume.info.location)
        if not volume.is_written:
            changes.unchecked.append(f"{location} is measured again where it turns out otherwise.")
            return
        watched, was = WatchedVolume(source, record, self._pace), source.as_it_was(record.folder)
        edits = watched.search(was, [], changes.is_finished, self._redo.changed, self._effort, [])
        changes.searches.append((watched, edits))
        if edits.is_touched:
            source.refuse_lost_chunks()
        if edits.unread:
            changes.unchecked.append(f"{location} may have changed. `run` searches it.")
        if count := sum(map(np.count_nonzero, edits.blocks.values())):
            cause = f"{volume.key}, {location}, has changed under {count:,} measured block(s)"
            yield Change("measured", cause, edits.blocks, is_accepted=True)

    def _compare_statistics(self) -> None:
        """Take the statistics again. Every block of a time point is made from its statistics."""
        changes, redo = self._changes, self._redo
        plan, main = changes.plan, changes.record.main
        # Where a plan has no hashes of them, they hold for as long as its input does.
        is_edited = any(change.kind == "input" for change in changes.found)
        if not (plan.statistics_seen or is_edited or self._effort.will_run):
            return
        fresh = self._drafts.remeasured(self._old)
        seen = plan.statistics_seen or statistics_hashes(plan if is_edited else fresh)
        differs = np.not_equal(seen, fresh.statistics_seen)
        plan = plan.model_copy(update={"statistics_seen": fresh.statistics_seen})
        if differs.any() and (plan.crops_by_statistics or not self._may_keep):
            differs = np.not_equal(statistics_hashes(plan), fresh.statistics_seen)
            blocks = changes.record.made_from_statistics(differs | bool(fresh.censuses))
            plan = plan.with_points(list(map(fresh.point, range(plan.time_count))))
            plan = plan.model_copy(update={"censuses": fresh.censuses})
            is_unused = not (blocks[main.name] & changes.record.done(main.name)).any()
            is_accepted = redo.changed or bool(self._asked) or is_unused or all(self._follows)
            changes.found.append(Change("input", _NEW_STATISTICS, blocks, is_accepted))
        changes.record = record_of(plan)

    def _compare_samples(self, stage: Stage[Plan]) -> None:
        """Choose a stage's sample tiles again. As with statistics, a named region keeps the old."""
        changes, redo, record = self._changes, self._redo, self._changes.record
        seen = [] if redo.changed else list(changes.plan.samples_seen)
        differs = np.zeros(changes.plan.time_count, bool)
        for time in np.flatnonzero(~changes.to_do_again()[stage.name]).tolist():
            if self._pace.is_over:
                changes.unchecked.append("The sample tiles may have changed. `run` compares them.")
                break
            if stored := stage.stored_sample(time):
                present = stage.present_sample(self._drafts.sources, time)
                if present not in (stored, *seen):
                    differs[time] = not self._may_keep
                    seen += [] if differs[time] else [present]
        changes.record = record_of(changes.plan.model_copy(update={"samples_seen": tuple(seen)}))
        if differs.any():
            is_used = record.done(record.main.name).reshape(len(differs), -1)[differs].any()
            follows = all(self._follows + ([] if redo.mask else self._mask_follows))
            kind: Literal["input", "mask"] = "input" if self._follows else "mask"
            is_accepted = redo.changed or follows or not is_used
            changes.found.append(Change(kind, _NEW_SAMPLE, {stage.name: differs}, is_accepted))


def _newly_replaced(old: Plan, new: Plan, number: int) -> list[Roi]:
    """Return the voxels of an input for which `replace_sections` now names another section."""
    was, now = (plan.config.input[number].replacements for plan in (old, new))
    info, sections = new.inputs[number].info, sorted({z for z, _ in was.items() ^ now.items()})
    if sections and TURNED in info.as_given.format:
        return [Roi((0, 0, 0), info.shape)]
    return [
        changed_with_given(info, Roi((z, 0, 0), (1, *info.as_given.shape[1:]))) for z in sections
    ]


def _follows(was: SourcePlan, volume: Volume) -> bool:
    """Whether a volume is another job's output, which that job has redone or made alike again."""
    before, now = was.info.as_read, volume.info.as_read
    if before.run_id == now.run_id:
        return not volume.is_written or bool(set(now.redone) - set(before.redone))
    return was.recipe is not None and was.recipe == recipe_in(volume)
