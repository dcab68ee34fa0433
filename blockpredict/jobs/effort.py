"""How hard each command looks for changes."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """How hard to look."""

    seconds: float = math.inf  # for reading again what has new file times
    will_run: bool = False  # True: also hash the blocks that have no hash yet
    is_lenient: bool = False  # True: a model or an input that is gone is only left unchecked

    @property
    def is_thorough(self) -> bool:
        """Whether to read what can't be listed, and to list the chunks of a very large output."""
        return self.seconds == math.inf


RUNNING, PLANNING = Effort(will_run=True), Effort(60)
CHECKING, GLANCING = Effort(is_lenient=True), Effort(5, is_lenient=True)
