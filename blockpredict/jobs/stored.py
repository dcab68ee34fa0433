"""What an earlier run left."""

from dataclasses import dataclass
from typing import NamedTuple

from blockpredict.config import Config
from blockpredict.errors import OutputError
from blockpredict.jobs import migrations
from blockpredict.outputs.existing import Existing, inspect_output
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

    @classmethod
    def read(cls, config: Config) -> "Stored":
        folder = RunFolder(config.run_folder)
        outputs = (inspect_output(output.blocks_path, folder.path) for output in config.output)
        try:
            return cls(migrations.read_plan(folder), tuple(outputs))
        except OSError as error:
            raise OutputError(
                f"Can't read {error.filename}: {error.strerror}. Check output.path and run_dir, "
                "and your access to them."
            ) from error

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
