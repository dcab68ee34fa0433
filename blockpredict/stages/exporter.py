"""How an output gets from its blocks in zarr into the format that the user asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from blockpredict import tables
from blockpredict.plans import OutputPlan, Plan
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import Stage


class Exporter(ABC):
    """Writes one output of a plan in one format. `tables.FORMATS` names the subclass for each."""

    label_dtype = "uint64"  # of objects, where the config gives none

    def __init__(self, plan: Plan, output: OutputPlan) -> None:
        self.plan, self.output, self.number = plan, output, plan.outputs.index(output)

    @abstractmethod
    def check(self) -> None:
        """Raise `ConfigError` for an output that the format can't hold."""

    @abstractmethod
    def stages(self, levels: Sequence[OutputStage[Plan]]) -> list[Stage[Plan]]:
        """Return the stages that write it, given those that fill each level of its blocks."""

    def notes(self) -> Iterator[str]:
        """Yield what `plan` should say about it."""
        title = tables.FORMATS[self.output.format].title
        yield (
            f"{self.output.path} is written as {title} once all blocks are in "
            f"{self.output.blocks_path}."
        )

    def title(self, name: str) -> str:
        """Return a stage's title, with the output's number if the job has several."""
        return name if len(self.plan.outputs) == 1 else f"{name} {self.number}"


def exporter_type(format: str) -> type[Exporter] | None:
    """Return None for zarr, whose blocks are the output."""
    name = None if format == "zarr" else tables.FORMATS[format].exporter
    return tables.load(name) if name else None


def exporters_of(plan: Plan) -> list[Exporter]:
    return [kind(plan, output) for output in plan.outputs if (kind := exporter_type(output.format))]
