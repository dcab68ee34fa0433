"""All that is known of the run folders of earlier releases. Nothing else tests a version."""

from collections.abc import Callable

from funlib.geometry import Roi

from blockpredict.jobs.drafts import Drafts
from blockpredict.plans import Plan
from blockpredict.runfolder import stored_plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.volumes.volume import Volume


def read_plan(folder: RunFolder) -> Plan | None:
    """Read a plan of any version. That of an old folder has a `state_view`. Nothing is written."""
    return stored_plan.read_plan(folder)


def upgrade(folder: RunFolder) -> None:
    """Bring a run folder to the present version. The caller holds its locks."""


def as_read_now(
    old: Plan, draft: Plan, drafts: Drafts, report: Callable[[str], None], seconds: float
) -> Plan:
    """Return a stored plan without the differences from its draft that are only the release's."""
    return old


def to_go_on_with(old: Plan, resumed: Plan) -> Plan:
    """Return the plan for resuming, with what a run of an earlier release must keep."""
    return resumed


def sampled_edits(plan: Plan, name: str, volume: Volume) -> list[Roi]:
    """Return where a volume differs from the samples that stood in for hashes of its blocks."""
    return []
