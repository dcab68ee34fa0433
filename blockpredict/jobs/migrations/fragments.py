"""What becomes of an agglomeration whose fragments an earlier release made, without firm edges."""

from collections.abc import Sequence

from blockpredict.errors import ResumeError
from blockpredict.jobs.stored import LostArray, Stored
from blockpredict.plans import Plan
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.marks import Marks
from blockpredict.tasks.segment.stages import Cut, Merge

NOTE = "An earlier release made its fragments by another rule, so it is all segmented again."


def keeps_its_labels(plan: Plan, stored: Stored, lost: Sequence[LostArray]) -> bool:
    """Whether it was once finished, and what it lacks now can be made without a new fragment."""
    if not stored.outputs[0].record.get("finished"):
        return False
    folder = RunFolder(plan.config.run_folder)
    marks = Marks(folder, plan)
    cut, merge = marks.stages[:2]
    assert isinstance(cut, Cut)
    assert isinstance(merge, Merge)
    if not (cut.missing(folder) & ~marks.masked(0)).any():
        return True
    if not stored.is_finished or any(array.stage.level == 0 for array in lost):
        return False
    if marks.left(cut.number).any() or (marks.left(merge.number) | merge.missing(folder)).any():
        raise ResumeError(
            f"{plan.outputs[0].path} is finished, but {folder.path} has lost files that only the "
            "earlier release that wrote it can make. Its labels are whole, and can be used as they "
            "are. To segment again, with other labels, use --overwrite."
        )
    return True
