"""Getting a job's outputs and run folder ready: creating them, or making again what was lost."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from blockpredict.errors import StopRunError, describe
from blockpredict.geometry.blocks import Flags
from blockpredict.geometry.volume_info import Box
from blockpredict.jobs import migrations
from blockpredict.jobs.changes import Changes, lost_blocks
from blockpredict.jobs.completion_record import withdraw_completion_record
from blockpredict.jobs.effort import RUNNING
from blockpredict.jobs.pending_redo import forget_redo
from blockpredict.jobs.planner import Decision
from blockpredict.outputs.lifecycle import announce_redo, record_inputs, set_complete
from blockpredict.outputs.store import store_of
from blockpredict.plans import Plan
from blockpredict.runfolder.block_record import BlockRecord
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.job_record import BlockSet, JobRecord
from blockpredict.tasks.task import record_of

_MOST_BOXES = 16


def prepare(decision: Decision, note: Callable[[str], None]) -> JobRecord:
    """Carry out a decision. The order lets a run resume after a kill at any step."""
    plan = decision.plan.model_copy(update={"state_view": None})
    folder, record = RunFolder(plan.config.run_folder), record_of(plan)
    if not decision.is_complete:
        withdraw_completion_record(plan.config)
    for product in decision.obstructed:
        product.remove_obstacle()
    if decision.changes:
        migrations.upgrade(folder)
        _clear_changed(decision, decision.changes, record, note)
        migrations.renew_checksums(record)
        if not record.is_complete():
            record = record_of(plan := plan.model_copy(update={"generation": plan.generation + 1}))
        if not decision.stored.plan or plan.to_json() != decision.stored.plan.to_json():
            folder.write_plan(plan)
        store_searches(decision.changes, record)
    else:
        for output in decision.to_clear:
            store_of(output).clear()
        folder.progress_file.unlink(missing_ok=True)
        record.set_outside(decision.outside)
        for volume in decision.watched:
            volume.store_listing(record.folder)
        folder.write_plan(plan)
        for output in plan.outputs:
            store_of(output).create(plan, output)
    for name, stage in record.stages.items():
        if record.left(name).any() or stage.level is not None:
            stage.product.prepare()
        if not record.of[name].marks_file.exists():
            record.of[name].marks_file.touch()  # from now on, a missing file means lost marks
    if decision.changes and (old := decision.stored.plan) and _reading(old) != _reading(plan):
        for output in plan.outputs:
            record_inputs(plan, output)
    folder.forget_other_runs(plan)
    forget_redo(plan)
    return record


def _reading(plan: Plan) -> object:
    """Return what a resume may change of how the inputs are read, and of what is made besides."""
    extras = [output.extras for output in plan.config.output]
    return plan.statistics(0), [setting.replacements for setting in plan.config.input], extras


def revised(record: JobRecord) -> JobRecord:
    """Store the statistics that a stage has found, and discard the blocks made with others."""
    if (revision := record.revision()) is None:
        return record
    plan, blocks = revision
    discard(record, blocks)
    plan = plan.model_copy(update={"generation": plan.generation + 1})
    for output in plan.outputs:
        record_inputs(plan, output)
    RunFolder(plan.config.run_folder).write_plan(plan)
    return record_of(plan)


def store_searches(changes: Changes, record: JobRecord) -> None:
    """Record that the blocks that are still done were made from the files as they were listed."""
    for volume, edits in changes.searches:
        for name, (blocks, hashes) in edits.first_hashes.items():
            done, part = record.done(name), volume.source.part
            generation = record.plan.generation
            record.of[name].add_column(blocks & done, part, hashes[done[blocks]], generation)
        if edits.is_touched:
            volume.store_listing(record.folder)


def discard(record: JobRecord, *blocks: BlockSet) -> None:
    """Mark blocks as not done, with all that was made from them, and tell the outputs' readers."""
    again, plan = record.with_dependents(*blocks), record.plan
    levels = (stage for stage in record.stages.values() if stage.level is not None)
    if finest := next(
        (stage for stage in levels if (again[stage.name] & record.done(stage.name)).any()), None
    ):
        flags = np.ones(len(plan.blocks()), bool) if finest.level else again[finest.name]
        for output in plan.outputs:
            announce_redo(output, _boxes_of(plan, flags))
    record.clear(again)


@contextmanager
def storage_faults(kinds: tuple[type[Exception], ...] = (OSError, ValueError)) -> Iterator[None]:
    """Turn a failed write into a message. tensorstore raises `ValueError` whatever the cause."""
    try:
        yield
    except kinds as error:
        raise StopRunError(
            f"Can't write the output or the run folder: {describe(error)}\n"
            "Free some space or fix the permissions. The same command then resumes the run."
        ) from error


def _clear_changed(
    decision: Decision, changes: Changes, record: JobRecord, note: Callable[[str], None]
) -> None:
    """Bring the marks of a job that resumes into agreement with its inputs and its products."""
    plan, stored = record.plan, decision.stored
    if record.outside is None:
        record.set_outside(decision.outside)
    found = changes.found
    # Marks go before arrays are made, or a kill in between would leave empty blocks marked done.
    for index, level in decision.lost:
        if stored.is_ours(stored.outputs[index]):
            set_complete(plan.outputs[index], False)
        record.clear({f"s{level}": np.ones(len(plan.blocks(level)), bool)})
    is_finished = stored.is_finished and not decision.lost
    if _recover_marks(record, is_finished, note) or decision.lost:
        found = [change for change in found if change.kind != "lost"]
        found += lost_blocks(record, RUNNING, *(change.blocks or {} for change in found))
    discard(record, *(change.blocks or {} for change in found))
    if record.outside is not None and (record.outside != decision.outside).any():
        record.set_outside(decision.outside)
    # No edit would reach the stages that the config no longer has.
    for file in record.folder.glob("*.done"):
        if file.stem not in record.stages and (size := file.stat().st_size):
            BlockRecord(record.folder, file.stem, size).clear(
                np.ones(size, bool), plan.generation + 1
            )


def _recover_marks(record: JobRecord, is_finished: bool, note: Callable[[str], None]) -> bool:
    """Set the marks that a crash or a deletion has lost. Return whether there were any."""
    has_recovered = False
    for name, stage in record.stages.items():
        own = record.of[name]
        # Complete outputs vouch for their own arrays, and not for what is stored elsewhere.
        if is_finished and stage.level is not None and record.left(name).any():
            own.set_done(~record.masked(name))
            has_recovered = True
        elif stage.product.has_checksums and not own.marks_file.exists():
            entries = own.read()
            if (whole := entries.recorded()).any():
                note("The done marks are missing. Stored blocks are compared with their checksums.")
                for index in np.flatnonzero(whole).tolist():
                    whole[index] = migrations.damage(stage, index, entries) is None
                own.set_done(whole)
                has_recovered = True
    return has_recovered


def _boxes_of(plan: Plan, flags: Flags) -> list[Box]:
    """Return boxes of output voxels that cover these blocks: one for each, or one around all."""
    grid = plan.grid()
    cells = np.argwhere(flags.reshape(-1, *grid.counts).any(0))
    ends = (
        [(cell, cell) for cell in cells]
        if len(cells) <= _MOST_BOXES
        else [(cells.min(0), cells.max(0))]
    )
    return [
        Box.model_validate(
            {
                "id": uuid.uuid4().hex[:12],
                "begin": (first * grid.block_shape).tolist(),
                "end": np.minimum((last + 1) * grid.block_shape, grid.shape).tolist(),
                "within": grid.shape,
            }
        )
        for first, last in ends
    ]
