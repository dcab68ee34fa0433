"""The preview of a segmentation: a small box, segmented at several thresholds."""

from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.errors import VolumeError, describe
from blockpredict.geometry.blocks import slices_of, triple
from blockpredict.plans import Level
from blockpredict.tasks.panels import Cuts, Panel, Sections, TaskPreview, as_sections
from blockpredict.tasks.segment.block_input import read_block
from blockpredict.tasks.segment.method import method_of
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.volumes.sources import Sources

_THRESHOLD_STEPS = (0, -0.2, 0.2)  # the job's own first, since a contact sheet shows the first
_LARGEST_PLAUSIBLE_SHARE = 0.9


def preview_objects(plan: SegmentPlan, sources: Sources, cuts: Cuts) -> TaskPreview:
    """Segment the box alone, and make a panel for each threshold."""
    box, inside = cuts.box, cuts.inside
    level = Level(shape=triple(box.shape), voxel_size=plan.voxel_size, factors=(1, 1, 1))
    part = plan.model_copy(update={"begin": triple(box.begin + plan.corner), "levels": (level,)})
    try:
        given = read_block(part, sources, Roi((0, 0, 0), box.shape))
    except Exception as error:  # each library has its own
        raise VolumeError(
            f"The voxels {box} can't be read: {describe(error)}\nLook elsewhere with --at."
        ) from error

    def cut(values: NDArray[Any]) -> Sections:
        return as_sections([values[slices_of(roi, box)] for roi in cuts.rois])

    grey = cut(given.values[method_of(plan).shown].mean(0, np.float32))
    low, high = min(each.min() for each in grey), max(each.max() for each in grey)
    under = [(each - low) / (high - low or 1) for each in grey]
    own, panels = plan.settings, []
    remarks = [("Note", f"Only {list(box.shape[-plan.ndim :])} voxels around it are segmented.")]
    unit = 1 if 0 <= own.threshold <= 1 else abs(own.threshold)
    for step in _THRESHOLD_STEPS:
        threshold = round(own.threshold + step * unit, 6)
        if step and unit == 1 and not 0 < threshold < 1:
            continue
        settings = own.model_copy(update={"threshold": threshold})
        config = plan.config.model_copy(update={"segment": settings})
        labels = method_of(part.model_copy(update={"config": config})).segment_whole(given)
        sizes = np.bincount(labels.ravel())[1:]
        alarm = None if sizes.size else "no objects"
        if sizes.max(initial=0) > _LARGEST_PLAUSIBLE_SHARE * labels.size:
            alarm = "one object fills it"
        title = f"threshold {threshold:g}" + ("" if step else ", as set")
        caption = f"{len(sizes):,} object(s)"
        window = 0, len(sizes)
        panels.append(Panel(title, caption, alarm, cut(labels), window, "objects", inside, under))
    return TaskPreview(panels, remarks)
