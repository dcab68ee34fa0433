"""What a run would do: the plan, and how it meets what is stored. Nothing here writes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from blockpredict.config import Config, is_url
from blockpredict.errors import OutputError, ResumeError
from blockpredict.formats.precomputed.checks import volumes_to_replace
from blockpredict.formats.tiff.checks import check_tiffs
from blockpredict.jobs.block_count import check_block_count
from blockpredict.jobs.exported_files import files_to_replace
from blockpredict.jobs.masking import PLANNING_SECONDS, MaskSurvey
from blockpredict.jobs.migrations import fragments as earlier_fragments
from blockpredict.jobs.migrations.headers import facts_to_go_on_with, with_corrected_facts
from blockpredict.jobs.migrations.nnunet import (
    continued,
    is_released_nnunet,
    why_redefined,
    with_present_spacing,
)
from blockpredict.jobs.redo import NO_REDO, Edits, Redo
from blockpredict.jobs.safety import check_destinations
from blockpredict.jobs.settings import changes
from blockpredict.jobs.sparing import NO_READS, Reads, check_inputs_spared
from blockpredict.jobs.stored import LostArray, Stored
from blockpredict.outputs.existing import (
    Existing,
    holds_data,
    inspect_output,
    is_same_place,
    mismatches,
    writing_fault,
)
from blockpredict.plans import OutputPlan, Plan, SourcePlan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages import stages_of
from blockpredict.tasks.predict.conditioning import Conditioner
from blockpredict.tasks.segment.merge_memory import check_merge_memory
from blockpredict.tasks.segment.planning import draft_segment_plan
from blockpredict.volumes.mask import Digests
from blockpredict.volumes.sources import Sources

_REDO_HINT = "\nAfter an edit, use `run --redo Z0:Z1,Y0:Y1,X0:X1` for an input, or `--redo mask`."
Source = TypeVar("Source", bound=SourcePlan)


@dataclass(frozen=True)
class Decision:
    """What a run will do: its plan, and whether it resumes, replaces or starts."""

    plan: Plan
    stored: Stored
    masked: NDArray[np.bool_]
    resumes: bool = False  # the stored done marks hold
    to_clear: tuple[str, ...] = ()
    files_to_replace: tuple[str, ...] = ()  # those of others, where a TIFF or a table is to be
    lost: tuple[LostArray, ...] = ()  # of a run that resumes: the arrays to make again
    note: str | None = None
    mask_digests: Digests | None = None  # to be stored, where the run has none yet
    to_redo: NDArray[np.bool_] | None = None  # the blocks that see an edit, if there is one


class Planner:
    """Decides on a job. `report` is told the progress of long reads.

    Only a `thorough` one takes more than a minute to check that a stored run's mask is unchanged.
    """

    def __init__(
        self,
        config: Config,
        sources: Sources,
        report: Callable[[str], None] = lambda _: None,
        thorough: bool = False,
        redo: Redo = NO_REDO,
    ) -> None:
        self._redo = redo
        self._report, self._thorough = report, thorough
        self._config, self._sources = config, sources
        self._folder = RunFolder(config.run_folder)
        self._redrafts: dict[str, Plan] = {}
        self._conditioner = Conditioner(sources, report)

    def decide(
        self, overwrite: bool = False, keep_finished: bool = False, others: Reads = NO_READS
    ) -> Decision:
        """Decide to resume or to start. Refuses to mix results, or to lose data unasked.

        With `keep_finished`, `overwrite` replaces a finished run only if something has changed.
        `others` is what the other jobs of the config read.
        """
        config = self._config
        check_destinations(config)
        stored = Stored.read(config)
        self._folder.check_usable()
        for output, found in zip(config.output, stored.outputs, strict=True):
            if found.kind == "other":
                raise OutputError(
                    f"{output.path} exists and is not an output array, so it is left alone, with "
                    f"--overwrite too. Choose a new path, such as {output.path}/prediction."
                )
        decision = None
        if stored.plan:
            self._check_no_other_owner(stored.plan, stored)
            decision = self._resume(stored, stored.plan, overwrite, keep_finished)
        decision = decision or self._start(stored, overwrite)
        check_tiffs(decision.plan)
        files = files_to_replace(decision.plan, self._folder, overwrite)
        replaced = files + volumes_to_replace(decision.plan, overwrite)
        check_inputs_spared(decision.plan, stored, replaced, decision.resumes, others)
        notes = [decision.note, *(f"--overwrite replaces {path}." for path in replaced)]
        return replace(decision, files_to_replace=files, note=" ".join(filter(None, notes)) or None)

    @cached_property
    def draft(self) -> Plan:
        """The plan for outputs that do not exist yet."""
        return self._conditioner.measured(self.outline)

    @cached_property
    def outline(self) -> Plan:
        """The draft without what needs a pass over the whole input. It can't be run."""
        return self._draft([None] * len(self._config.output))

    def _redraft(self, old: Plan) -> Plan:
        """The plan for the present config and sources, with the geometry and padding of `old`."""
        if old.run_id not in self._redrafts:
            self._redrafts[old.run_id] = self._draft([None] * len(self._config.output), old)
        return self._redrafts[old.run_id]

    def _draft(self, adopted: Sequence[Existing | None], started: Plan | None = None) -> Plan:
        if self._config.segment:
            plan = draft_segment_plan(self._config, self._sources, adopted)
        else:
            from blockpredict.tasks.predict.planning import (
                draft_plan,  # torch takes seconds to import
            )

            plan = draft_plan(self._config, self._sources, self._sources.model, adopted, started)
        check_block_count(plan)
        return plan

    def refuse_changes(self, old: Plan) -> None:
        """Refuse if the config, the model or a volume differs from that of `old`."""
        self._refuse(self._changes(old))

    def _refuse(self, changed: Sequence[str]) -> None:
        if changed:
            raise ResumeError(
                f"The run in {self._folder.path} was started with other settings:\n"
                + "".join(f"  {change}\n" for change in changed[:8])
                + "Restore them to resume, give another output path, or replace the output with "
                "--overwrite."
                + _REDO_HINT
                * any(change.startswith("the voxels of") for change in changed)
            )

    def _changes(self, old: Plan) -> list[str]:
        draft = self._redraft(old)
        # An adopted array may have another format than a new one would get.
        rows = zip(self._config.output, draft.outputs, strict=True)
        formats = {index: output.zarr_format for index, output in enumerate(old.outputs)}
        outputs = tuple(
            new.model_copy(update={"zarr_format": formats[index]})
            if index in formats and not asked.zarr_format
            else new
            for index, (asked, new) in enumerate(rows)
        )
        model = draft.model
        if not self._config.segment and self._sources.model.has_digest(old.model.digest):
            model = model.model_copy(update={"digest": old.model.digest})
        old = Edits(old, draft, self._redo).accepted(self._sources)
        seconds = math.inf if self._thorough else PLANNING_SECONDS
        old = with_corrected_facts(old, draft, self._sources, self._report, seconds)
        old = with_present_spacing(old, draft)
        kept = {"outputs": outputs, "model": model, "firm_edges": old.firm_edges}
        return changes(old, draft.model_copy(update=kept))

    def _resume(
        self, stored: Stored, old: Plan, overwrite: bool, keep_finished: bool
    ) -> Decision | None:
        config = self._config
        if not any(map(stored.is_ours, stored.outputs)) or (overwrite and self._changes(old)):
            return None
        self.refuse_changes(old)
        for index, found in enumerate(stored.outputs):
            if stored.is_ours(found) and not found.is_output(old, index) and not overwrite:
                raise ResumeError(
                    f"{config.output[index].path} was output.{found.record.get('output')} of this "
                    f"run, and is now output.{index}. Restore the paths, or use --overwrite."
                )
        plan = stored.surviving_plan(config)
        if plan is None:
            return None
        edits = Edits(plan, self._redraft(old), self._redo)
        plan = _relocated(edits.accepted(self._sources), self._redraft(old))
        lost = stored.lost_arrays(plan, config)
        if overwrite and (lost or (stored.is_finished and not keep_finished)):
            return None
        has_work = lost or edits.regions or edits.mask or not stored.is_finished
        if is_released_nnunet(old) and has_work:
            measured = self._conditioner.measured(self._redraft(old))
            if overwrite and why_redefined(old, measured):
                return None
            plan = continued(old, plan, measured)
        before, plan = plan, self._conditioner.measured(plan) if edits.regions else plan
        survey = MaskSurvey(plan, self._sources, self._report)
        masking = survey.for_stored_run(self._folder, self._thorough, edits.mask)
        if overwrite and masking.changed:
            return None
        self._refuse(masking.changed)
        self._check_can_remake(stored, old, plan, lost)
        notes = [f"{array.path} is missing or empty, and is made again." for array in lost]
        is_outdated = not plan.firm_edges and (
            bool(edits.regions or edits.mask)
            or not earlier_fragments.keeps_its_labels(plan, stored, lost)
        )
        plan = plan.model_copy(update={"firm_edges": True}) if is_outdated else plan
        if not config.segment:
            notes += self._padding_notes(plan)
        elif not stored.is_finished:
            notes += check_merge_memory(plan, self._sources, masking.masked, not self._thorough)
        to_redo = None
        if is_outdated:
            to_redo = np.ones_like(masking.masked)
            notes.append(earlier_fragments.NOTE)
        elif edits.regions or edits.mask:
            to_redo = edits.blocks(plan) | (plan != before)  # every block sees the statistics
            if masking.to_redo is not None:
                to_redo |= stages_of(plan)[0].blocks_seeing_mask(masking.to_redo)
            to_redo &= ~masking.masked
            notes.append(f"{np.count_nonzero(to_redo):,} block(s) see an edit, and are done again.")
        if overwrite and not stored.is_finished:
            notes.append("--overwrite resumes this unfinished run, as nothing changed.")
        note = " ".join([*notes, *masking.notes]) or None
        is_over = stored.is_finished and not lost and not edits.mask
        return Decision(
            plan,
            stored,
            masking.masked,
            resumes=True,
            lost=tuple(lost),
            note=note,
            mask_digests=None if is_over else masking.digests,
            to_redo=to_redo,
        )

    def _padding_notes(self, plan: Plan) -> list[str]:
        """A note for each input that the run pads otherwise than the model's file asks."""
        asked = self._sources.model.pads(len(plan.inputs))
        return [
            f"The model asks for padding with {own}, but this run began with {used.pad} and keeps "
            "that. Values near the volume's faces differ; a new output gets the model's padding."
            for setting, used, own in zip(self._config.input, plan.config.input, asked, strict=True)
            if own not in (None, used.pad) and "pad" not in setting.model_fields_set
        ]

    def _check_can_remake(
        self, stored: Stored, old: Plan, plan: Plan, lost: list[LostArray]
    ) -> None:
        """Refuse if a lost array is only mislaid, or if other data has taken its place."""
        for array in lost:
            index = array.output
            output, found, before = plan.outputs[index], stored.outputs[index], old.outputs[index]
            if stored.is_ours(found):
                path = array.path
                obstacle = "holds data of unknown origin" if holds_data(path) else None
            elif is_same_place(old.config.run_folder, self._folder.path) and inspect_output(
                before.path, self._folder.path
            ).is_output(old, index):
                raise ResumeError(
                    f"output.{index} of this run is at {before.path}, not at {output.path}. "
                    "Correct the path, or move the output there."
                )
            else:
                path, obstacle = output.path, self._obstacle(output, found)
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
            if any(is_same_place(output.path, new.path) for new in self._config.output):
                continue
            has_copy = any(found.is_output(old, index) for found in stored.outputs)
            if (is_other_job or has_copy) and (
                inspect_output(output.path, self._folder.path).is_output(old, index)
            ):
                raise ResumeError(
                    f"{self._folder.path} is the run folder of {output.path}. "
                    "Give this job a run_dir of its own."
                )

    def _start(self, stored: Stored, overwrite: bool) -> Decision:
        to_clear, adopted, notes = [], [], []
        for output, found in zip(self.outline.outputs, stored.outputs, strict=True):
            obstacle = self._obstacle(output, found)
            if obstacle and not overwrite:
                raise OutputError(
                    f"{output.path} {obstacle}.\n"
                    "Give another output path, or replace it with --overwrite."
                )
            # An empty array of an earlier run of ours is replaced: its chunks were our choice.
            is_replaced = bool(obstacle or found.record)
            to_clear += [output.path] if is_replaced else []
            adopted.append(found if found.kind == "array" and not is_replaced else None)
            if adopted[-1]:
                notes.append(f"{output.path} is adopted, with its own chunks and compression.")
            elif obstacle:
                notes.append(f"--overwrite replaces {output.path}.")
        plan = self._conditioner.measured(self._draft(adopted)) if any(adopted) else self.draft
        masking = MaskSurvey(plan, self._sources, self._report).for_new_run()
        if plan.config.segment:
            notes += check_merge_memory(plan, self._sources, masking.masked, not self._thorough)
        note = " ".join([*notes, *masking.notes]) or None
        return Decision(
            plan,
            stored,
            masking.masked,
            to_clear=tuple(to_clear),
            note=note,
            mask_digests=masking.digests,
        )

    def _obstacle(self, output: OutputPlan, found: Existing) -> str | None:
        """Why what is at the output's path can't be written to as it is."""
        if found.kind == "nothing":
            return None
        if found.kind == "array" and found.metadata and output.layout == "array":
            if wrong := mismatches(found.metadata, self.outline, output):
                return "exists, and its " + "; its ".join(wrong)
            # An object store has no lock, so an empty array there may belong to a live run.
            if not (found.run_id and is_url(output.path)) and not holds_data(output.path):
                fault = writing_fault(output.path, found.metadata)
                return fault and f"exists, and is stored in a way that can't be written ({fault})"
        if found.run_id:
            return (
                f"was written by run {found.run_id}, but {self._folder.path} is not that run's "
                "folder, or has lost its plan.json. To resume it, set run_dir as it was"
            )
        if found.kind == "array" and not holds_data(output.path):
            return "is a plain array, but the run needs an OME-Zarr image"
        return "holds data of unknown origin"


def _relocated(stored: Plan, fresh: Plan) -> Plan:
    """The stored plan, with the present config and the places at which its volumes are now."""

    def moved(old: Source, new: SourcePlan) -> Source:
        # What an older plan did not yet record is taken from now on.
        facts = facts_to_go_on_with(stored, old.facts, new.facts)
        update = {"facts": facts, "roi_sample": old.roi_sample or new.roi_sample}
        return old.model_copy(update=update | new.model_dump(include={"shortfall"}))

    return stored.model_copy(
        update={
            "config": fresh.config,
            "inputs": tuple(map(moved, stored.inputs, fresh.inputs)),
            "mask": stored.mask and fresh.mask and moved(stored.mask, fresh.mask),
        }
    )
