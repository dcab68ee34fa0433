"""Creating outputs, and keeping the record of their run. The caller holds the locks."""

from collections.abc import Sequence

from blockpredict.geometry.volume_info import Box
from blockpredict.outputs.provenance import now, provenance
from blockpredict.outputs.store import store_of
from blockpredict.plans import OutputPlan, Plan


def is_created(plan: Plan, output: OutputPlan, level: int) -> bool:
    """Whether this run has made what is at the place of one level of an output."""
    return _is_ours(plan, output) and store_of(output).has_level(plan, output, level)


def create_again(plan: Plan, output: OutputPlan, level: int) -> None:
    """Make a lost level."""
    store = store_of(output)
    if _is_ours(plan, output):
        store.create_level(plan, output, level)
    else:
        store.clear()
        store.create(plan, output)


def _is_ours(plan: Plan, output: OutputPlan) -> bool:
    record = store_of(output).record()
    return (record.get("run_id"), record.get("output")) == (plan.run_id, plan.outputs.index(output))


def announce_redo(output: OutputPlan, boxes: Sequence[Box]) -> None:
    """Mark an output as incomplete, and record for its readers where it will change."""
    record = (store := store_of(output)).record()
    redone = [*record.get("redone", ()), *(box.model_dump(mode="json") for box in boxes)]
    store.write_record(output, record | {"complete": False, "redone": redone})


def record_inputs(plan: Plan, output: OutputPlan) -> None:
    """Bring the config and the inputs' normalisation in an output's record up to date."""
    store, fresh = store_of(output), provenance(plan, output)
    store.write_record(output, store.record() | {key: fresh[key] for key in ("inputs", "config")})


def set_complete(output: OutputPlan, complete: bool) -> None:
    """Record whether all blocks of an output are stored."""
    record = (store := store_of(output)).record()
    if record.get("complete") != complete:
        record |= {"complete": True, "finished": now()} if complete else {"complete": False}
    store.write_record(output, record)
