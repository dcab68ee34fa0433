"""What becomes of an agglomeration whose fragments an earlier release made, without firm edges."""

import numpy as np

from blockpredict.jobs.migrations.rulings import Ruling
from blockpredict.outputs.existing import Existing, read_metadata
from blockpredict.stages.job_record import JobRecord


def ruling(record: JobRecord, is_whole: bool, is_edited: bool) -> Ruling:
    """Keep the labels of a run that was once finished, while that takes no new fragment.

    `is_whole` says that the output is complete, and has lost no block of its finest level.
    """
    plan, cut, merge = record.plan, record.main, record.stages["merge"]
    attributes = Existing("array", read_metadata(plan.outputs[0].blocks_path)).record
    if attributes.get("finished") and not is_edited:
        if not (cut.product.missing(record.of[cut.name], True) & ~record.masked(cut.name)).any():
            return Ruling(plan)
        if is_whole:
            left = record.left(merge.name) | merge.product.missing(record.of[merge.name], True)
            if not (left.any() or record.left(cut.name).any()):
                return Ruling(plan)
            return Ruling(
                plan,
                f"{plan.outputs[0].path} is finished, but {plan.config.run_folder} has lost files "
                "that only the earlier release that wrote it can make. Its labels are whole, and "
                "can be used as they are. To segment again, with other labels, use --overwrite.",
            )
    return Ruling(
        plan.model_copy(update={"firm_edges": True}),
        "An earlier release made its fragments by another rule, so it is all segmented again.",
        {cut.name: np.ones(len(cut.blocks), bool)},
    )
