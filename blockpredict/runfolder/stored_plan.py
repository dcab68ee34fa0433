"""Reading a run folder's plan as the plan of its task."""

import json
from collections.abc import Callable
from typing import Any

from blockpredict import tables
from blockpredict.errors import ResumeError
from blockpredict.plans import RUN_FOLDER_VERSION, Plan
from blockpredict.runfolder.folder import RunFolder

PlanFields = dict[str, Any]


def read_plan(
    folder: RunFolder, migrated: Callable[[PlanFields], PlanFields] = lambda fields: fields
) -> Plan | None:
    """Return None if the folder has no plan. `migrated` brings an old one up to date."""
    if not (file := folder.plan_file).is_file():
        return None
    try:
        fields = json.loads(file.read_bytes())
        if fields["version"] > RUN_FOLDER_VERSION:
            raise ResumeError(
                f"{file} has version {fields['version']}, from a newer blockpredict; this one "
                f"reads up to {RUN_FOLDER_VERSION}. Upgrade blockpredict."
            )
        fields = migrated(fields)
        plan: Plan = tables.load(tables.TASKS[fields["task"]]).plan_type.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise ResumeError(
            f"{file} is damaged ({str(error).splitlines()[0]}). Restore it, or delete it and "
            "start again with --overwrite."
        ) from error
    return plan
