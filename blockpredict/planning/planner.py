"""What a run would do: the plan, and how it meets what is stored. Nothing here writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from blockpredict.config import Config
from blockpredict.errors import OutputError, ResumeError
from blockpredict.outputs.existing import (
    Existing,
    holds_data,
    inspect_output,
    mismatches,
)
from blockpredict.plan_file import Plan
from blockpredict.planning.fingerprint import changes
from blockpredict.planning.masking import masked_blocks
from blockpredict.planning.safety import check_destinations
from blockpredict.planning.stored import Stored
from blockpredict.scheduling.marks import Marks
from blockpredict.scheduling.run_folder import RunFolder
from blockpredict.sources import Sources


@dataclass(frozen=True)
class Decision:
    plan: Plan
    stored: Stored
    masked: NDArray[np.bool_]
    resumes: bool = False  # the stored done marks hold
    to_clear: tuple[str, ...] = ()
    note: str | None = None


class Planner:
    def __init__(self, config: Config, sources: Sources) -> None:
        self._config, self._sources = config, sources
        self._folder = RunFolder(config.run_folder)

    def decide(self, overwrite: bool = False) -> Decision:
        """Raises if the run would mix results, or lose data without `overwrite`."""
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
        if stored.plan and any(map(stored.is_ours, stored.outputs)):
            if decision := self._resume(stored, stored.plan, overwrite):
                return decision
        elif stored.plan:
            self._check_abandoned(stored.plan)
        return self._start(stored, overwrite)

    @cached_property
    def draft(self) -> Plan:
        """The plan for outputs that do not exist yet."""
        return self._draft([None] * len(self._config.output))

    def _draft(self, adopted: Sequence[Existing | None]) -> Plan:
        from blockpredict.planning.drafting import draft_plan  # torch takes seconds to import

        return draft_plan(self._config, self._sources, self._sources.model, adopted)

    def refuse_changes(self, old: Plan) -> None:
        if changed := self._changes(old):
            raise ResumeError(
                f"The run in {self._folder.path} was started with other settings:\n"
                + "".join(f"  {change}\n" for change in changed[:8])
                + "Restore them to resume, give another output path, or replace the output with "
                "--overwrite."
            )

    def _changes(self, old: Plan) -> list[str]:
        # An adopted array may have another format than a new one would get.
        rows = zip(self._config.output, self.draft.outputs, strict=True)
        formats = {index: output.zarr_format for index, output in enumerate(old.outputs)}
        outputs = tuple(
            new.model_copy(update={"zarr_format": formats[index]})
            if index in formats and not asked.zarr_format
            else new
            for index, (asked, new) in enumerate(rows)
        )
        return changes(old, self.draft.model_copy(update={"outputs": outputs}))

    def _resume(self, stored: Stored, old: Plan, overwrite: bool) -> Decision | None:
        config = self._config
        if overwrite and self._changes(old):
            return None
        self.refuse_changes(old)
        plan = stored.intact_plan(config)
        if plan is None:
            ours = [
                o.path
                for o, f in zip(config.output, stored.outputs, strict=True)
                if stored.is_ours(f)
            ]
            reason = "An output was deleted or replaced, so every block is done again."
            return self._start(stored, overwrite, ours, reason)
        plan = plan.model_copy(update={"config": config})
        marks = Marks(self._folder, plan)
        if overwrite and marks.is_complete():
            return None
        note = "--overwrite resumes this unfinished run, as nothing changed." if overwrite else None
        return Decision(plan, stored, marks.masked(0), resumes=True, note=note)

    def _check_abandoned(self, old: Plan) -> None:
        """The run folder may be reused only once the outputs that it describes are gone."""
        for output in old.outputs:
            if inspect_output(output.path, self._folder.path).run_id == old.run_id:
                raise ResumeError(
                    f"{self._folder.path} is the run folder of {output.path}. "
                    "Give this job a run_dir of its own."
                )

    def _start(
        self, stored: Stored, overwrite: bool, ours: Sequence[str] = (), note: str | None = None
    ) -> Decision:
        to_clear, adopted = [], []
        for output, found in zip(self.draft.outputs, stored.outputs, strict=True):
            obstacle = None
            if found.kind == "array" and found.metadata and output.layout == "array":
                if wrong := mismatches(found.metadata, self.draft, output):
                    obstacle = "exists, and its " + "; its ".join(wrong)
                elif holds_data(output.path):
                    obstacle = "holds data of unknown origin"
            elif found.kind != "nothing":
                obstacle = "holds data of unknown origin"
            if obstacle and not overwrite and output.path not in ours:
                raise OutputError(
                    f"{output.path} {obstacle}.\n"
                    "Give another output path, or replace it with --overwrite."
                )
            # An empty array of an earlier run of ours is replaced: its chunks were our choice.
            replace = bool(obstacle or found.record)
            to_clear += [output.path] if replace else []
            adopted.append(found if found.kind == "array" and not replace else None)
        plan = self._draft(adopted) if any(adopted) else self.draft
        masked = masked_blocks(plan, self._sources)
        return Decision(plan, stored, masked, to_clear=tuple(to_clear), note=note)
