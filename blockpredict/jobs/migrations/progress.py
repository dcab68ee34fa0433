"""The last report of an old release's scheduler, which the next run replaces."""

import json
from typing import Any

from blockpredict.jobs.migrations.stored_plans import is_old, stage_names
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.output_stage import clipped_counter
from blockpredict.storage.records import AnyRecord, read_record


def read_progress(plan: Plan, kind: type[AnyRecord]) -> AnyRecord | None:
    """Return `read_record` of a job's progress.json, whichever release wrote it."""
    file = RunFolder(plan.config.run_folder).progress_file
    if (report := read_record(file, kind)) or not is_old(plan):
        return report
    try:
        return kind.model_validate(_converted(json.loads(file.read_bytes()), stage_names(plan)))
    except (OSError, ValueError, LookupError):
        return None


def _converted(report: dict[str, Any], names: list[str]) -> dict[str, Any]:
    report["counts"] = {clipped_counter(i): n for i, n in enumerate(report.pop("clipped"))}
    for failure in report["failures"]:
        number = failure.pop("level" if "level" in failure else "stage")  # the first in version 1
        failure["stage"] = names[number]
    return report
