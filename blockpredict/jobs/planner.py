"""What a run would do: the plan, and how it meets what is stored. Nothing here writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from blockpredict.config import is_url
from blockpredict.errors import OutputError, ResumeError
from blockpredict.geometry.blocks import Flags
from blockpredict.jobs.block_inputs import block_inputs, measured_inputs
from blockpredict.jobs.changes import Changes, find_changes, settings_changes
from blockpredict.jobs.drafts import Drafts
from blockpredict.jobs.edits import Pace, WatchedVolume
from blockpredict.jobs.effort import PLANNING, Effort
from blockpredict.jobs.masking import MaskScan
from blockpredict.jobs.redo import NO_REDO, Redo
from blockpredict.jobs.safety import check_destinations
from blockpredict.jobs.sparing import NO_READS, Reads, check_inputs_spared
from blockpredict.jobs.stored import LostArray, Stored
from blockpredict.outputs.existing import (
    Existing,
    holds_data,
    is_same_place,
    mismatches,
    writing_fault,
)
from blockpredict.outputs.store import store_of, stored_level
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.job_record import JobRecord
from blockpredict.stages.product import Product
from blockpredict.tasks.task import record_of
from blockpredict.volumes.sources import Sources

_CENSUS_NOTE = "Workers first read the whole input for its statistics, whatever the roi and mask."


@dataclass(frozen=True)
class Decision:
    """What a run will do: its plan, and whether it resumes, replaces or starts."""

    record: JobRecord
    stored: Stored
    outside: Flags  # the blocks of a time point that the mask leaves out
    changes: Changes | None = None  # set if it resumes; `run` accepts them all
    lost: Sequence[LostArray] = ()  # of a run that resumes: the arrays to make again
    to_clear: Sequence[OutputPlan] = ()  # where those of other runs are replaced
    obstructed: Sequence[Product] = ()  # those with something else in their place
    watched: Sequence[WatchedVolume] = ()
    notes: Sequence[str] = ()

    @property
    def plan(self) -> Plan:
        return self.record.plan

    @property
    def is_complete(self) -> bool:
        """Whether there is nothing to do."""
        return self.changes is not None and self.changes.is_complete


class Planner:
    """Decides on a job. `report` is told the progress of long reads."""

    def __init__(
        self,
        sources: Sources,
        report: Callable[[str], None] = lambda _: None,
        effort: Effort = PLANNING,
        redo: Redo = NO_REDO,
    ) -> None:
        self._config, self._sources, self._drafts = sources.config, sources, Drafts(sources, report)
        self._report, self._effort, self._redo = report, effort, redo
        self._folder = RunFolder(self._config.run_folder)

    def decide(
        self, overwrite: bool = False, keep_finished: bool = False, others: Reads = NO_READS
    ) -> Decision:
        """Decide to resume or to start. Refuses to mix results, or to lose data unasked.

        With `keep_finished`, `overwrite` replaces a finished run only if something has changed.
        `others` is what the other jobs of the config read.
        """
        config = self._config
        check_destinations(config)
        earlier = Stored.read(config)
        may_keep = earlier.remains and (keep_finished or not overwrite)
        if may_keep and (kept := self._keep_exports(earlier, overwrite)):
            return kept
        stored = earlier.on_disk
        self._folder.check_usable()
        for output, found in zip(config.output, stored.outputs, strict=True):
            if found.kind == "other":
                raise OutputError(
                    f"{output.blocks_path} exists and is not an output array, so it is left alone, "
                    f"with --overwrite too. Choose a new path, such as {output.path}/prediction."
                )
        decision = None
        if stored.plan:
            self._check_no_other_owner(stored.plan, stored)
            if not (overwrite and stored.is_finished and not keep_finished):
                decision = self._resume(stored, overwrite)
        decision = decision or self._start(stored, overwrite)
        products = dict.fromkeys(stage.product for stage in decision.record.stages.values())
        obstacles = {product: each for product in products if (each := product.obstacle())}
        for path, what, _ in () if overwrite else obstacles.values():
            raise OutputError(
                f"{path} {what}.\n"
                "Move it away, give another output path, or replace it with --overwrite."
            )
        resumes = decision.changes is not None
        check_inputs_spared(decision.plan, earlier, list(obstacles.values()), resumes, others)
        notes = [*decision.notes, *(f"--overwrite replaces {o.path}." for o in obstacles.values())]
        notes += [n for each in measured_inputs(decision.plan, self._sources) for n in each.notes]
        return replace(decision, obstructed=list(obstacles), notes=notes)

    def _keep_exports(self, stored: Stored, overwrite: bool) -> Decision | None:
        """Return a decision to do nothing if exports whose blocks were deleted are up to date."""
        plan = stored.own_plan(self._config)
        assert plan
        changes = find_changes(stored, plan, self._drafts, self._effort, self._redo)
        if changes.is_complete and (outside := changes.record.outside) is not None:
            watched = [volume for volume, _ in changes.searches]
            return Decision(
                changes.record, stored, outside, changes, watched=watched, notes=changes.unchecked
            )
        if stored.has_nothing_to_resume and not overwrite:
            raise changes.refusal(changes.found)
        return None

    def _resume(self, stored: Stored, overwrite: bool) -> Decision | None:
        """Return None if the run must start anew."""
        config, old = self._config, stored.plan
        if old is None or not any(map(stored.is_ours, stored.outputs)):
            return None
        plan = stored.surviving_plan(config)
        if plan is None:
            if not overwrite:
                self._refuse_other_outputs(stored, old)
            return None
        changes = find_changes(stored, plan, self._drafts, self._effort, self._redo)
        record, lost = changes.record, stored.lost_arrays(changes.record)
        if overwrite and (changes.unaccepted or lost):
            return None
        if changes.unaccepted:
            raise changes.refusal(changes.unaccepted)
        plan, notes = changes.plan, list[str]()
        self._check_can_remake(stored, old, plan, lost)
        again = changes.to_do_again()
        outside = self._still_outside(changes)
        for index, level in lost:
            path = plan.outputs[index].array_path(level)
            notes.append(f"{path} is missing or empty, and is made again.")
        notes += [
            f"{c.cause}, which are made again."
            for c in changes.found
            if c.kind == "measured" or (c.kind == "lost" and not lost)
        ]
        if rulings := [c.cause for c in changes.found if c.kind == "release"]:
            notes += rulings
        elif changes.has_stale_voxels or self._redo:
            count = np.count_nonzero(again[record.main.name] & ~record.main.masked(outside))
            notes.append(f"{count:,} block(s) see an edit, and are done again.")
        if not stored.is_finished:
            notes += self._drafts.task.review(plan, self._sources, outside, self._effort.will_run)
            notes += ["--overwrite resumes this unfinished run, as nothing changed."] * overwrite
        watched = [volume for volume, _ in changes.searches]
        notes += changes.unchecked
        return Decision(record, stored, outside, changes, lost, watched=watched, notes=notes)

    def _refuse_other_outputs(self, stored: Stored, old: Plan) -> None:
        """Refuse a config that has gained, lost or swapped outputs."""
        if changed := settings_changes(stored, self._drafts, self._effort):
            raise Changes(record_of(old), False).refusal(changed)
        for index, found in enumerate(stored.outputs):
            if stored.is_ours(found) and not found.is_output(old, index):
                raise ResumeError(
                    f"{self._config.output[index].path} was output.{found.record.get('output')} "
                    f"of this run, and is now output.{index}. Restore the paths, or use "
                    "--overwrite."
                )

    def _still_outside(self, changes: Changes) -> Flags:
        """Return the blocks that stay skipped. One that was done is not, as it must be set to 0."""
        record = changes.record
        main, outside = record.main, record.outside
        scan = MaskScan(record.plan, self._sources, self._report)
        if outside is None:
            done = record.done(main.name) | record.of[main.name].read().recorded()
            return scan.outside()[0] & ~done.reshape(main.blocks.times, -1).any(0)
        for change in changes.found:
            if change.kind == "mask" and change.blocks and main.name in change.blocks:
                outside = outside & ~change.blocks[main.name].reshape(main.blocks.times, -1).any(0)
        return outside

    def _check_can_remake(
        self, stored: Stored, old: Plan, plan: Plan, lost: list[LostArray]
    ) -> None:
        """Refuse if a lost array is only mislaid, or if other data has taken its place."""
        for index, level in lost:
            output, found, before = plan.outputs[index], stored.outputs[index], old.outputs[index]
            if stored.is_ours(found):
                files = stored_level(plan, output, level)
                path = files.path
                obstacle = "holds data of unknown origin" if files.holds_data() else None
            elif is_same_place(old.config.run_folder, self._folder.path) and store_of(
                before
            ).inspect(self._folder.path).is_output(old, index):
                raise ResumeError(
                    f"output.{index} of this run is at {before.path}, not at {output.path}. "
                    "Correct the path, or move the output there."
                )
            else:
                path, obstacle = output.blocks_path, self._obstacle(output, found)
            if obstacle:
                raise OutputError(
                    f"{path} {obstacle}.\nMove it away, and the run makes that array again. "
                    "Or replace all outputs with --overwrite."
                )

    def _check_no_other_owner(self, old: Plan, stored: Stored) -> None:
        """Refuse to let one set of marks serve two jobs, or an output and a copy of it."""
        if not is_same_place(old.config.run_folder, self._folder.path):
            return  # the run folder is itself a copy
        is_other_job = not any(map(stored.is_ours, stored.outputs))
        for index, output in enumerate(old.outputs):
            if any(
                is_same_place(output.blocks_path, new.blocks_path) for new in self._config.output
            ):
                continue
            has_copy = any(found.is_output(old, index) for found in stored.outputs)
            if (is_other_job or has_copy) and (
                store_of(output).inspect(self._folder.path).is_output(old, index)
            ):
                raise ResumeError(
                    f"{self._folder.path} is the run folder of {output.blocks_path}. "
                    "Give this job a run_dir of its own."
                )

    def _start(self, stored: Stored, overwrite: bool) -> Decision:
        to_clear, adopted, notes = [], [], []
        for output, found in zip(self._drafts.outline.outputs, stored.outputs, strict=True):
            obstacle, path = self._obstacle(output, found), output.blocks_path
            if obstacle and not overwrite:
                raise OutputError(
                    f"{path} {obstacle}.\nGive another output path, or replace it with --overwrite."
                )
            # An empty array of an earlier run of ours is replaced: its chunks were our choice.
            is_replaced = bool(obstacle or found.record)
            to_clear += [output] if is_replaced else []
            adopted.append(found if found.kind == "array" and not is_replaced else None)
            if adopted[-1]:
                notes.append(f"{path} is adopted, with its own chunks and compression.")
            elif obstacle:
                notes.append(f"--overwrite replaces {path}.")
        plan, will_run = self._drafts.for_new_run(adopted), self._effort.will_run
        record, pace = record_of(plan), Pace(self._report)
        read = [*block_inputs(plan, self._sources), *measured_inputs(plan, self._sources)]
        watched = [WatchedVolume(each, record, pace) for each in read]
        for volume in watched:
            volume.source.refuse_lost_chunks()
            if will_run:
                volume.begin_watching()
        outside, of_mask = MaskScan(plan, self._sources, self._report).outside()
        notes += [*self._drafts.task.review(plan, self._sources, outside, will_run), *of_mask]
        notes += [_CENSUS_NOTE] * bool(plan.censuses)
        return Decision(record, stored, outside, to_clear=to_clear, watched=watched, notes=notes)

    def _obstacle(self, output: OutputPlan, found: Existing) -> str | None:
        """Why what is at the output's path can't be written to as it is."""
        if found.kind == "nothing":
            return None
        if found.kind == "array" and found.metadata and output.layout == "array":
            if wrong := mismatches(found.metadata, self._drafts.outline, output):
                return "exists, and its " + "; its ".join(wrong)
            # An object store has no lock, so an empty array there may belong to a live run.
            if not (found.run_id and is_url(output.blocks_path)) and not holds_data(
                output.blocks_path
            ):
                fault = writing_fault(output.blocks_path, found.metadata)
                return fault and f"exists, and is stored in a way that can't be written ({fault})"
        if found.run_id:
            return (
                f"was written by run {found.run_id}, but {self._folder.path} is not that run's "
                "folder, or has lost its plan.json. To resume it, set run_dir as it was"
            )
        if found.kind == "array" and not holds_data(output.blocks_path):
            return "is a plain array, but the run needs an OME-Zarr image"
        return "holds data of unknown origin"
