"""What an earlier run left."""

from dataclasses import dataclass

from blockpredict.config import Config, is_url
from blockpredict.errors import OutputError
from blockpredict.outputs.existing import Existing, holds_data, inspect_output, read_metadata
from blockpredict.outputs.provenance import level_record
from blockpredict.plan_file import OutputPlan, Plan
from blockpredict.scheduling.marks import Marks
from blockpredict.scheduling.run_folder import RunFolder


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
        old = self.plan
        if (
            not old
            or len(old.outputs) != len(self.outputs)
            or not all(found.is_output(old, index) for index, found in enumerate(self.outputs))
        ):
            return None
        paths = [{"path": output.path} for output in config.output]
        outputs = tuple(o.model_copy(update=p) for o, p in zip(old.outputs, paths, strict=True))
        return old.model_copy(update={"outputs": outputs})

    def intact_plan(self, config: Config) -> Plan | None:
        """The same, if its marks still speak of these outputs."""
        plan = self.own_plan(config)
        if plan is None:
            return None
        marks = Marks(RunFolder(config.run_folder), plan)
        arrays = ((output, level) for output in plan.outputs for level in range(output.levels))
        intact = marks.exist() and all(_is_intact(plan, marks, *array) for array in arrays)
        return plan if intact else None


def _is_intact(plan: Plan, marks: Marks, output: OutputPlan, level: int) -> bool:
    path = output.array_path(level)
    mark = level_record(plan, output, level)
    if output.layout == "ome" and Existing("array", read_metadata(path)).record != mark:
        return False
    # `rm -r output/*` spares hidden files, and so the metadata and the marks. Listing an object
    # store would take minutes.
    return is_url(path) or not (marks.done(level) & ~marks.masked(level)).any() or holds_data(path)
