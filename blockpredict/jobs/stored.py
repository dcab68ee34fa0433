"""What an earlier run left."""

from dataclasses import dataclass
from typing import NamedTuple

from blockpredict.config import Config, is_url
from blockpredict.errors import OutputError
from blockpredict.outputs.existing import Existing, holds_data, inspect_output, read_metadata
from blockpredict.outputs.provenance import level_record
from blockpredict.plans import OutputPlan, Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.marks import Marks
from blockpredict.stages.output_stage import OutputStage


class LostArray(NamedTuple):
    """An array that must be made again: the number of its output, and the stage that fills it."""

    output: int
    stage: OutputStage

    @property
    def path(self) -> str:
        return self.stage.plan.outputs[self.output].array_path(self.stage.level)


@dataclass(frozen=True)
class Stored:
    """What is on disk. A decision holds for as long as this is the same."""

    plan: Plan | None
    outputs: tuple[Existing, ...]

    @classmethod
    def read(cls, config: Config) -> "Stored":
        outputs = (inspect_output(output.path, config.run_folder) for output in config.output)
        try:
            return cls(RunFolder(config.run_folder).read_plan(), tuple(outputs))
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
        paths = [{"path": output.path} for output in config.output]
        outputs = tuple(o.model_copy(update=p) for o, p in zip(old.outputs, paths, strict=True))
        settings, table = old.config, config.output[0].table
        if table and settings.output[0].table:
            moved = settings.output[0].model_copy(update={"table": table})
            settings = settings.model_copy(update={"output": (moved,)})
        return old.model_copy(update={"outputs": outputs, "config": settings})

    def intact_plan(self, config: Config) -> Plan | None:
        """The stored plan, if none of its arrays is lost."""
        plan = self.own_plan(config)
        return plan if plan and not self.lost_arrays(plan, config) else None

    def is_complete(self, config: Config) -> bool:
        """Whether every block of the stored plan is done, and none of its arrays is lost."""
        plan = self.intact_plan(config)
        return (
            plan is not None and Marks(RunFolder(config.run_folder), plan).is_complete_and_intact()
        )

    def lost_arrays(self, plan: Plan, config: Config) -> list[LostArray]:
        """The arrays that were deleted, replaced or emptied, or that a kill left uncreated."""
        marks = Marks(RunFolder(config.run_folder), plan)
        return [
            LostArray(index, stage)
            for index, (output, found) in enumerate(zip(plan.outputs, self.outputs, strict=True))
            for stage in marks.stages
            if isinstance(stage, OutputStage) and stage.level < output.levels
            if not (self.is_ours(found) and _is_intact(marks, output, stage, found))
        ]

    @property
    def is_finished(self) -> bool:
        """Whether every output says that the stored run completed it."""
        return all(self.is_ours(found) and found.record.get("complete") for found in self.outputs)


def _is_intact(marks: Marks, output: OutputPlan, stage: OutputStage, found: Existing) -> bool:
    path = output.array_path(stage.level)
    mark = level_record(stage.plan, output, stage.level)
    if output.layout == "ome" and Existing("array", read_metadata(path)).record != mark:
        return False
    has_done_block = found.record.get("complete") or marks.done(stage.number).any()
    # `rm -r output/*` spares hidden files, and so the metadata and the marks. Listing an object
    # store would take minutes.
    return is_url(path) or not has_done_block or holds_data(path)
