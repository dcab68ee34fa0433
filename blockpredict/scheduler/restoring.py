"""Making again what a stored run has lost, and leaving the rest as it is."""

from collections.abc import Callable

import numpy as np

from blockpredict.outputs.arrays import Outputs, checksum
from blockpredict.outputs.lifecycle import clear_output, create_level, create_output, set_complete
from blockpredict.planning.planner import Decision
from blockpredict.plans.plan import Plan
from blockpredict.runfolder.checksums import Checksums, Recorded
from blockpredict.runfolder.folder import RunFolder
from blockpredict.stages.marks import Flags, Marks


def restore(decision: Decision, folder: RunFolder, note: Callable[[str], None]) -> None:
    """Bring the marks and the arrays of a run that resumes into agreement."""
    plan, stored, marks = decision.plan, decision.stored, Marks(folder, decision.plan)
    if not marks.exist():
        marks.start(decision.masked)
    lost_levels = {level for _, level in decision.lost}
    for level in set(marks.levels) - lost_levels:
        if stored.is_finished and marks.left(level).any():
            marks.replace_done(level, ~marks.masked(level))
    # Marks go before arrays are made, or a kill in between would leave empty blocks marked done.
    for index, level in decision.lost:
        if stored.is_ours(stored.outputs[index]):
            set_complete(plan.outputs[index], False)
        marks.take_over_from_server(level)
        marks.replace_done(level, np.zeros(len(plan.grid(level)), bool))
    if 0 in lost_levels:  # computed anew, it may round otherwise
        marks.clear(0, np.ones(len(plan.grid()), bool))
    _make_arrays(decision)
    for level in filter(marks.were_lost, marks.levels):
        if recorded := Checksums(folder, plan).read(level):
            note("The done marks are missing. Stored blocks are compared with their checksums.")
            marks.replace_done(level, _stored_whole(plan, level, recorded))


def _make_arrays(decision: Decision) -> None:
    plan, stored = decision.plan, decision.stored
    for index, level in decision.lost:
        output = plan.outputs[index]
        if stored.is_ours(stored.outputs[index]):
            if output.layout == "ome":
                clear_output(output.array_path(level))
                create_level(plan, output, level)
        elif level == 0:
            clear_output(output.path)  # at most an empty array, whose chunks may not suit
            create_output(plan, output)


def _stored_whole(plan: Plan, level: int, recorded: Recorded) -> Flags:
    """Which blocks hold what a worker wrote to them."""
    arrays, grid = Outputs(plan).levels[level], plan.grid(level)
    whole = np.zeros(len(grid), bool)
    for index in recorded.blocks:
        try:
            values = [array.read(grid.roi(index)) for array in arrays]
        except ValueError:  # a torn chunk
            continue
        whole[index] = checksum(values) in recorded.of(index)
    return whole
