"""The stages that a key of `output` adds to a job, such as a table."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from blockpredict.plans import Plan
from blockpredict.stages.stage import Stage


class Extra(ABC):
    """A row of `tables.EXTRA_STAGES`.

    Its key may be added, changed or removed on a resume. So its product must count as missing what
    was made with another setting.
    """

    # The type of the key's value. A text, or a mapping's `path`, is taken for a place that it
    # writes, which is kept apart from the inputs and from other jobs.
    Setting: ClassVar[Any]
    task: ClassVar[str]  # the row of `tables.TASKS` whose jobs can have it
    purpose: ClassVar[str]  # continues "`KEY`, which", in the refusal for another task

    @abstractmethod
    def stages(self, setting: Any, earlier: Mapping[str, Stage[Plan]]) -> list[Stage[Plan]]:
        """Return its stages, given the job's others by name. `setting` is plain data."""
