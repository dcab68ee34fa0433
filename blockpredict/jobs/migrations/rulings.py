"""What becomes of an old run whose blocks today's release would make otherwise."""

from typing import NamedTuple

from blockpredict.plans import Plan
from blockpredict.stages.job_record import BlockSet


class Ruling(NamedTuple):
    """The plan to go on with. A `cause` with no `blocks` is a refusal."""

    plan: Plan
    cause: str | None = None
    blocks: BlockSet | None = None  # to be done again
