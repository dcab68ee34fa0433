"""Getting a job's outputs and run folder ready: creating them, or making again what was lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from blockpredict.errors import StopRunError, describe
from blockpredict.geometry.blocks import Flags
from blockpredict.jobs.planner import Decision
from blockpredict.jobs.redo import boxes_of
from blockpredict.outputs.arrays import checksum
from blockpredict.outputs.lifecycle import announce_redo, clear_output, create_output, set_complete
from blockpredict.runfolder.checksums import Checksums, Recorded
from blockpredict.runfolder.folder import RunFolder
from blockpredict.runfolder.mask_record import MaskRecord
from blockpredict.stages.marks import Marks
from blockpredict.stages.output_stage import OutputStage
from blockpredict.stages.stage import StoredReader


def prepare(decision: Decision, folder: RunFolder, note: Callable[[str], None]) -> None:
    """Carry out a decision. The order lets a run resume after a kill at any step."""
    plan, marks = decision.plan, Marks(folder, decision.plan)
    if decision.mask_digests is not None and decision.to_redo is None:
        MaskRecord(folder, plan).start(decision.mask_digests)
    for file in decision.files_to_replace:
        Path(file).unlink(missing_ok=True)
    if decision.resumes:
        _restore(decision, marks)
        _recover_lost_marks(marks, folder, note)
        for stage in marks.lost_stages():
            marks.clear(stage.number, np.ones(stage.count, bool))
        if decision.to_redo is not None:
            _clear_edited(decision, decision.to_redo, marks, folder)
        _clear_missing_sources(marks, folder)
        for stage in marks.stages:
            if marks.left(stage.number).any():
                stage.prepare(folder)
        dropped = _forget_dropped_stages(decision, marks, folder)
        if decision.to_redo is None and marks.is_complete() and not dropped:
            return
        folder.write_plan(plan)
    else:
        for stage in marks.stages:
            stage.prepare(folder)
        for path in decision.to_clear:
            clear_output(path)
        folder.progress_file.unlink(missing_ok=True)
        marks.start(decision.masked)
        folder.write_plan(plan)
        for output in plan.outputs:
            create_output(plan, output)
    folder.forget_other_runs(plan)
    for done_marks in marks.of_stage:
        done_marks.file.touch()  # from now on, a missing file means lost marks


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


def _restore(decision: Decision, marks: Marks) -> None:
    """Bring the marks and the arrays of a job that resumes into agreement."""
    plan, stored = decision.plan, decision.stored
    if not marks.exist():
        marks.start(decision.masked)
    lost_stages = {lost.stage.number for lost in decision.lost}
    # Complete outputs vouch for their own arrays, and not for what other stages store elsewhere.
    intact = {stage.number for stage in marks.stages if isinstance(stage, OutputStage)}
    for number in intact - lost_stages:
        if stored.is_finished and marks.left(number).any():
            marks.of_stage[number].replace(~marks.masked(number))
    # Marks go before arrays are made, or a kill in between would leave empty blocks marked done.
    for index, stage in decision.lost:
        if stored.is_ours(stored.outputs[index]):
            set_complete(plan.outputs[index], False)
        if stage.needs_gpu:  # computed again, it may round differently
            marks.clear(stage.number, np.ones(stage.count, bool))
        marks.of_stage[stage.number].replace(np.zeros(stage.count, bool))
    for index in sorted({lost.output for lost in decision.lost}):
        output = plan.outputs[index]
        if not stored.is_ours(stored.outputs[index]):
            clear_output(output.path)  # at most an empty array, whose chunks may not suit
            create_output(plan, output)
        elif output.layout == "ome":
            for lost in decision.lost:
                if lost.output == index:
                    lost.stage.remake_array(output)


def _clear_edited(decision: Decision, blocks: Flags, marks: Marks, folder: RunFolder) -> None:
    """Mark blocks as not done. The records that would accept the edit are written last."""
    plan = decision.plan
    if blocks.any():
        boxes = boxes_of(plan, blocks)
        for output in plan.outputs:
            announce_redo(output, boxes)
    marks.clear(0, np.tile(blocks, plan.time_count))
    marks.start(decision.masked)
    if decision.mask_digests is not None:
        MaskRecord(folder, plan).replace(decision.mask_digests)


def _clear_missing_sources(marks: Marks, folder: RunFolder) -> None:
    """Mark as not done the blocks whose files are gone, where a stage has yet to read them."""
    for stage in reversed(marks.stages):
        if marks.left(stage.number).any():
            for source, missing in stage.missing_sources(folder):
                if (lost := missing & marks.done(source.number)).any():
                    for output in stage.plan.outputs:
                        set_complete(output, False)
                    marks.clear(source.number, lost)


def _forget_dropped_stages(decision: Decision, marks: Marks, folder: RunFolder) -> bool:
    """Clear the marks of stages that the config no longer has, as no edit would reach them."""
    assert decision.stored.plan
    before, names = Marks(folder, decision.stored.plan), [stage.name for stage in marks.stages]
    dropped = [stage for stage in before.stages if stage.name not in names]
    for stage in dropped:
        before.clear(stage.number, np.ones(stage.count, bool))
    return bool(dropped)


def _recover_lost_marks(marks: Marks, folder: RunFolder, note: Callable[[str], None]) -> None:
    for stage, done_marks in zip(marks.stages, marks.of_stage, strict=True):
        if done_marks.exist():
            continue
        recorded = Checksums(folder, stage.plan).read(stage.number)
        if recorded and (read := stage.stored_reader(folder)):
            note("The done marks are missing. Stored blocks are compared with their checksums.")
            done_marks.replace(_stored_whole(read, recorded, stage.count))


def _stored_whole(read: StoredReader, recorded: Recorded, count: int) -> Flags:
    """Return the blocks that hold what a worker wrote to them."""
    whole = np.zeros(count, bool)
    for index in recorded.blocks:
        try:
            found = (checksum(values, slab) for slab, (_, values) in enumerate(read(index)))
            whole[index] = all(each in recorded.of(index) for each in found)
        except (ValueError, OSError):  # a torn chunk
            continue
    return whole
