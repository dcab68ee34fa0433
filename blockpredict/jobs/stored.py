"""What an earlier run left."""

import itertools
import os
from dataclasses import dataclass
from typing import NamedTuple

from blockpredict.config import Config
from blockpredict.errors import OutputError
from blockpredict.jobs import migrations
from blockpredict.jobs.completion_record import completion_record, read_completion_record
from blockpredict.outputs.existing import Existing
from blockpredict.outputs.provenance import ATTRIBUTE
from blockpredict.outputs.store import store_of
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.job_record import JobRecord
from blockpredict.stages.output_stage import Arrays
from blockpredict.tasks.task import record_of


class LostArray(NamedTuple):
    """An array that must be made again."""

    output: int
    level: int


@dataclass(frozen=True)
class Stored:
    """What is on disk. A decision holds for as long as this is the same."""

    plan: Plan | None  # with the paths that it had then
    outputs: tuple[Existing, ...]
    # Set if a completion record stands in for the deleted blocks of exports: what is really there.
    remains: "Stored | None" = None

    @classmethod
    def read(cls, config: Config) -> "Stored":
        folder = RunFolder(config.run_folder)
        outputs = (store_of(output).inspect(folder.path) for output in config.output)
        try:
            stored = cls(migrations.read_plan(folder), tuple(outputs))
        except OSError as error:
            raise OutputError(
                f"Can't read {error.filename}: {error.strerror}. Check output.path and run_dir, "
                "and your access to them."
            ) from error
        return stored._with_completion_record(config) or stored

    def _with_completion_record(self, config: Config) -> "Stored | None":
        """Return the finished run of the exports that have no blocks, if it is on record."""
        lack_blocks = [
            found.kind == "nothing" and output.is_exported and os.path.lexists(output.path)
            for output, found in zip(config.output, self.outputs, strict=True)
        ]
        record = completion_record(config) if any(lack_blocks) else None
        plan = record and read_completion_record(record)
        if not plan or len(plan.outputs) != len(self.outputs):
            return None
        if self.plan and (self.plan.run_id, self.plan.generation) != (plan.run_id, plan.generation):
            return None
        planned, found = list(plan.outputs), list(self.outputs)
        for index in itertools.compress(itertools.count(), lack_blocks):
            planned[index] = planned[index].model_copy(update={"has_blocks": False})
            attribute = {"run_id": plan.run_id, "output": index, "complete": True}
            found[index] = Existing("nothing", {"attributes": {ATTRIBUTE: attribute}})
        stored = Stored(plan.model_copy(update={"outputs": tuple(planned)}), tuple(found), self)
        return stored if stored.is_finished and stored.own_plan(config) else None

    @property
    def on_disk(self) -> "Stored":
        """What a run could go on from."""
        return self.remains or self

    @property
    def has_nothing_to_resume(self) -> bool:
        """Whether the run is known only by its completion record."""
        return not any(map(self.on_disk.is_ours, self.on_disk.outputs))

    def is_ours(self, found: Existing) -> bool:
        return self.plan is not None and found.run_id == self.plan.run_id

    def own_plan(self, config: Config) -> Plan | None:
        """The stored plan at the config's paths, if it wrote all of these outputs."""
        return self.surviving_plan(config) if all(map(self.is_ours, self.outputs)) else None

    def surviving_plan(self, config: Config) -> Plan | None:
        """The stored plan at the config's paths, if at least one of its outputs is there."""
        old = self.plan
        if not old or len(old.outputs) != len(self.outputs):
            return None
        ours = [(index, found) for index, found in enumerate(self.outputs) if self.is_ours(found)]
        if not ours or not all(found.is_output(old, index) for index, found in ours):
            return None
        outputs, settings = [], []
        for planned, was, now in zip(old.outputs, old.config.output, config.output, strict=True):
            place = {"path": now.path, "format": now.format, "blocks_path": now.blocks_path}
            outputs.append(planned.model_copy(update=place))
            settings.append(was.placed_as(now))
        moved = old.config.model_copy(update={"output": tuple(settings), "run_dir": config.run_dir})
        return old.model_copy(update={"outputs": tuple(outputs), "config": moved})

    def looks_complete(self, config: Config) -> bool:
        """Whether every block is marked as done. Nothing is searched for changes."""
        plan = self.own_plan(config)
        return plan is not None and self.is_finished and record_of(plan).is_complete()

    def lost_arrays(self, record: JobRecord) -> list[LostArray]:
        """The arrays that were deleted, replaced or emptied, or that a kill left uncreated."""
        return [
            LostArray(output, stage.level)
            for stage in record.stages.values()
            if stage.level is not None
            for output in Arrays(record.plan, stage.level).lost_outputs(
                self.is_finished or bool(record.done(stage.name).any())
            )
        ]

    @property
    def is_finished(self) -> bool:
        """Whether every output says that the stored run completed it."""
        return all(self.is_ours(found) and found.record.get("complete") for found in self.outputs)
