"""A `--redo` that a job has yet to carry out, since a run can stop before that job's turn."""

import contextlib
from dataclasses import replace
from pathlib import Path

from funlib.geometry import Roi

from blockpredict.config import Config
from blockpredict.errors import BlockpredictError
from blockpredict.geometry.blocks import Triple
from blockpredict.jobs.redo import Redo
from blockpredict.jobs.stored import Stored
from blockpredict.plans import Plan
from blockpredict.runfolder.locks import refuse_if_locked
from blockpredict.storage.records import Record, read_record, write_record


class _Pending(Record):
    run_id: str
    boxes: tuple[tuple[Triple, Triple], ...]  # the begin and shape, in voxels of the first input
    changed: bool
    mask: bool


def store_redo(config: Config, redo: Redo) -> None:
    """Keep a request in the run folder of a started job, where every command finds it."""
    # Whatever stands in the way also refuses the job in its turn, and is reported then.
    with contextlib.suppress(BlockpredictError, OSError):
        refuse_if_locked(config)
        if (plan := Stored.read(config).surviving_plan(config)) is None:
            return
        redo = with_pending_redo(plan, redo)
        boxes = dict.fromkeys((tuple(roi.begin), tuple(roi.shape)) for roi in redo.regions(plan))
        asked = {"boxes": [*boxes], "changed": redo.changed, "mask": redo.mask and bool(plan.mask)}
        if any(asked.values()):
            write_record(
                _file(plan.config), _Pending.model_validate({"run_id": plan.run_id, **asked})
            )


def with_pending_redo(plan: Plan, redo: Redo) -> Redo:
    """Return a request together with what is left of earlier ones."""
    pending = read_record(_file(plan.config), _Pending)
    if pending is None or pending.run_id != plan.run_id:
        return redo
    return replace(
        redo,
        boxes=tuple(Roi(*box) for box in pending.boxes),
        changed=redo.changed or pending.changed,
        mask=redo.mask or pending.mask,
    )


def forget_redo(plan: Plan) -> None:
    """Call it once the blocks are marked as not done."""
    _file(plan.config).unlink(missing_ok=True)


def has_pending_redo(config: Config) -> bool:
    return _file(config).exists()


def _file(config: Config) -> Path:
    return config.run_folder / "redo.json"
