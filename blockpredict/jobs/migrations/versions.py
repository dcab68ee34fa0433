"""Reading the stored plans of earlier releases."""

from collections.abc import Callable
from typing import Any

RUN_FOLDER_VERSION = 3
StoredPlan = dict[str, Any]


def _from_version_1(plan: StoredPlan) -> StoredPlan:
    """Version 1 could not tell a default timeout from a given one, and stored 30m for both."""
    blocks = plan["config"]["blocks"]
    if blocks["timeout"] == "30m":
        blocks["timeout"] = None
    return plan | {"first_version": 1}


def _from_version_2(plan: StoredPlan) -> StoredPlan:
    for output in plan["config"]["output"]:
        if output["range"] == [0, 1]:  # stored also where none was given
            output["range"] = None
    if offsets := plan["config"].get("model", {}).get("neighborhood"):
        in_3d = [[0, *offset][-3:] for offset in offsets]
        plan["model"]["neighborhoods"] = [in_3d] * len(plan["outputs"])
    plan["firm_edges"] = not plan.get("edges")
    return plan | {"first_version": plan.get("first_version", 2)}


# Each takes the JSON of its version to that of the next. A new field with a default needs no code.
# The other files of a run folder are read in every version by their own classes.
_MIGRATIONS: dict[int, Callable[[StoredPlan], StoredPlan]] = {
    1: _from_version_1,
    2: _from_version_2,
}


def migrated(plan: StoredPlan) -> StoredPlan:
    """Return a stored plan in the present version."""
    for version in range(plan["version"], RUN_FOLDER_VERSION):
        plan = _MIGRATIONS[version](plan) | {"version": version + 1}
    return plan
