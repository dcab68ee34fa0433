"""What an earlier run left."""

from dataclasses import dataclass

from blockpredict.config import Config, is_url
from blockpredict.outputs.existing import Existing, holds_data, inspect_output, read_metadata
from blockpredict.plan_file import Plan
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
        return cls(RunFolder(config.run_folder).read_plan(), tuple(outputs))

    def is_ours(self, found: Existing) -> bool:
        return self.plan is not None and found.run_id == self.plan.run_id

    def own_plan(self, config: Config) -> Plan | None:
        """The stored plan at the config's paths, if it wrote all of these outputs."""
        old = self.plan
        if (
            not old
            or len(old.outputs) != len(self.outputs)
            or not all(map(self.is_ours, self.outputs))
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
        # `rm -r output/*` spares hidden files, and so the metadata and the marks.
        emptied = any(
            marks.had_data(index)
            and not is_url(output.path)
            and not holds_data(output.array_path())
            for index, output in enumerate(plan.outputs)
        )
        levels = (read_metadata(o.array_path(n)) for o in plan.outputs for n in range(o.levels))
        return plan if marks.exist() and not emptied and all(levels) else None
