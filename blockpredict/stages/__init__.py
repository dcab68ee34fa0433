"""The kinds of stage. A new kind is one file here, and one line in `STAGE_KINDS`."""

from blockpredict.formats.precomputed.export import PrecomputedScale
from blockpredict.formats.tiff.export import TiffExport
from blockpredict.plans import Plan
from blockpredict.stages.downsample import Downsample
from blockpredict.stages.stage import Stage
from blockpredict.tasks.predict.stage import Predict
from blockpredict.tasks.segment.stages import Cut
from blockpredict.tasks.segment.table import Table

# In the order in which they run. Stored checksums know a stage by its position in a job, so a new
# kind must not come before the stages of plans that already exist.
STAGE_KINDS: list[type[Stage]] = [
    Predict,
    Cut,
    Downsample,
    TiffExport,
    PrecomputedScale,
    Table,  # last, since a job can gain or lose it
]


def stages_of(plan: Plan) -> list[Stage]:
    """Return the stages of a job, in order."""
    stages: list[Stage] = []
    for kind in STAGE_KINDS:
        stages += kind.planned(plan, stages)
    return stages
