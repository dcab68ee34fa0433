"""The stages that a key of `output` adds to a job, such as a table."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from blockpredict import tables
from blockpredict.config import MeasuredConfig
from blockpredict.plans import Plan
from blockpredict.stages.stage import Stage


class Extra(ABC):
    """A row of `tables.EXTRA_STAGES`. A subclass's docstring describes its key to users.

    Its key may be added, changed or removed on a resume. So its product must count as missing what
    was made with another setting.
    """

    # The type of the key's value. A text, or a mapping's `path`, is taken for a place that it
    # writes, which is kept apart from the inputs and from other jobs.
    Setting: ClassVar[Any]
    task: ClassVar[str]  # the row of `tables.TASKS` whose jobs can have it
    purpose: ClassVar[str]  # continues "`KEY`, which", in the refusal for another task

    def check(self, setting: Any, plan: Plan) -> None:  # noqa: B027 (optional)
        """Refuse a plan that can't have it."""

    # The keys of its setting that map names to volumes, which become the config's `measured`.
    volume_keys: ClassVar[Mapping[str, type[MeasuredConfig]]] = {}

    def folders(self, setting: Any) -> dict[str, str]:
        """Return the folders that it fills in the output, by their keys in a precomputed `info`.

        They are named there once the job is complete, and deleted when the output is replaced.
        """
        return {}

    def complete(self, setting: Any, plan: Plan) -> None:  # noqa: B027 (optional)
        """Tell the readers of what it has made that the job is complete."""

    @abstractmethod
    def stages(self, setting: Any, earlier: Mapping[str, Stage[Plan]]) -> list[Stage[Plan]]:
        """Return its stages, given the job's others by name. `setting` is plain data."""


def extras_of(plan: Plan) -> Iterator[tuple[Extra, Any]]:
    """Yield those that a job asks for, each with its setting."""
    for output in plan.config.output:
        for key in filter(output.extras.get, tables.EXTRA_STAGES):
            yield tables.load(tables.EXTRA_STAGES[key])(), output.extras[key]
