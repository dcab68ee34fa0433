"""The status of each job of an experiment. Nothing here writes."""

from collections.abc import Iterator
from typing import Any

from blockpredict.errors import BlockpredictError
from blockpredict.jobs.completion_cache import Receipt, valid_receipt
from blockpredict.jobs.expanding import Entry, Experiment
from blockpredict.jobs.stored import Stored
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.tools.status import read_status, status_as_json


def job_statuses(experiment: Experiment) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Yield each job with the fields of `status --json`."""
    incomplete: set[Entry] = set()
    for entry in experiment.entries:
        fields = _status_of(entry)
        if fields["complete"] and not incomplete.isdisjoint(entry.sources):
            fields |= {"complete": False, "stale": True}
        if not fields["complete"]:
            incomplete.add(entry)
        yield entry, fields


def _status_of(entry: Entry) -> dict[str, Any]:
    config = entry.config
    if not RunFolder(config.run_folder).plan_file.exists():
        return status_as_json(None)
    # A receipt says nothing here about the outputs that a job has read.
    if not entry.sources and (receipt := valid_receipt(config)):
        return _from_receipt(receipt)
    try:
        status = read_status(config)
        if status and entry.sources and _reads_replaced_output(status.plan, entry):
            return status_as_json(status) | {"complete": False, "stale": True}
        return status_as_json(status)
    except BlockpredictError as error:
        return status_as_json(None) | {"error": str(error)}


def _reads_replaced_output(plan: Plan, entry: Entry) -> bool:
    """Whether an output that this job has read was replaced since, or redone in part."""
    read = {each.facts.run_id: each.facts for each in (*plan.inputs, plan.mask) if each}
    for source in entry.sources:
        records = [output.record for output in Stored.read(source.config).outputs]
        facts = read.get(records[0].get("run_id", ""))
        redone = {box["id"] for record in records for box in record.get("redone", ())}
        if facts is None or redone - {box.id for box in facts.redone}:
            return True
    return False


def _from_receipt(receipt: Receipt) -> dict[str, Any]:
    rows = [
        (name, {"total": total, "done": total - masked, "masked": masked}, is_level)
        for name, total, masked, is_level in receipt.stages
    ]
    return status_as_json(None) | {
        "started": True,
        "complete": True,
        **rows[0][1],
        "levels": [counts for _, counts, is_level in rows if is_level],
        "stages": [{"name": name, **counts} for name, counts, _ in rows],
    }
