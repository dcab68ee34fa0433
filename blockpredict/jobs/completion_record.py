"""A copy of a complete job's plan and records, which outlives the blocks of its exports.

Users may delete those blocks, and with them the run folder. The copy has the form of a run folder,
so the same search for changes says whether the exports are still up to date. It holds no voxels.
"""

import contextlib
import shutil
from pathlib import Path

from blockpredict.config import Config
from blockpredict.errors import ResumeError
from blockpredict.jobs import migrations
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder, state_folder
from blockpredict.stages.job_record import JobRecord
from blockpredict.tasks.task import record_of

_RECORDS = (".done", ".entries", ".listing", ".json", "masked.npy")


def record_beside(export: str) -> RunFolder:
    path = Path(export)
    return RunFolder(path.with_name(f".{path.name}.completion"))


def completion_record(config: Config) -> RunFolder | None:
    """Return its place, beside the job's first export, or None if the job has no export."""
    return next((record_beside(o.path) for o in config.output if o.is_exported), None)


def read_completion_record(record: RunFolder) -> Plan | None:
    """Return its plan, or None if it is not there or is damaged."""
    try:
        plan = migrations.read_plan(record)
    except (OSError, ResumeError):
        return None
    return plan and _viewed_in(record, plan)


def _viewed_in(record: RunFolder, plan: Plan) -> Plan:
    """Return a plan whose state is read from the completion record."""
    own = str(record.path / f"run-{plan.run_id}")
    return plan.model_copy(update={"state_view": plan.state_view or own})


def write_completion_record(plan: Plan) -> None:
    """Copy a complete job's records, or update the copy. The caller holds its locks."""
    if (record := completion_record(plan.config)) is None:
        return
    state, copied = state_folder(plan), _viewed_in(record, plan)
    plan_file = RunFolder(plan.config.run_folder).plan_file
    with contextlib.suppress(OSError):  # the job is complete without it
        is_new = not (record.plan_file.exists() and state_folder(copied).exists())
        if not is_new and record.plan_file.read_bytes() == plan_file.read_bytes():
            return
        others = [entry.name for entry in state.iterdir() if not entry.name.endswith(_RECORDS)]
        shutil.copytree(state, state_folder(copied), ignore=lambda *_: others, dirs_exist_ok=True)
        if is_new:
            seal_products(record_of(copied))
        shutil.copy(plan_file, record.plan_file)  # last, since it makes the copy count


def seal_products(record: JobRecord) -> None:
    """Vouch for the files of a job's exports as they are now."""
    for name, stage in record.stages.items():
        stage.product.seal(record.of[name])


def withdraw_completion_record(config: Config) -> None:
    """Delete it, before anything that it vouches for changes."""
    if (record := completion_record(config)) and record.path.is_dir():
        record.plan_file.unlink(missing_ok=True)
        shutil.rmtree(record.path)
