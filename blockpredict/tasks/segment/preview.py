"""The preview of a segmentation: a small box, segmented at several thresholds."""

from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.errors import RefusedError, StopRunError, VolumeError, describe
from blockpredict.geometry.blocks import slices_of, triple
from blockpredict.machine.devices import device_here
from blockpredict.plans import Level
from blockpredict.tasks.panels import Cuts, Panel, Sections, TaskPreview, as_greys, as_sections
from blockpredict.tasks.segment.block_input import read_block
from blockpredict.tasks.segment.method import method_of
from blockpredict.tasks.segment.plan import SegmentPlan
from blockpredict.volumes.sources import Sources

_LARGEST_PLAUSIBLE_SHARE = 0.9


def preview_objects(plan: SegmentPlan, sources: Sources, cuts: Cuts) -> TaskPreview:
    """Segment the box alone, and make a panel for each threshold."""
    box, own = cuts.box, plan.settings
    level = Level(shape=triple(box.shape), voxel_size=plan.voxel_size, factors=(1, 1, 1))
    part = plan.model_copy(update={"begin": triple(box.begin + plan.corner), "levels": (level,)})
    try:
        given = read_block(part, sources, Roi((0, 0, 0), box.shape))
    except Exception as error:  # each library has its own
        raise VolumeError(
            f"The voxels {box} can't be read: {describe(error)}\nLook elsewhere with --at."
        ) from error

    def cut(values: NDArray[Any]) -> Sections:
        return as_sections([values[:, *slices_of(roi, box)] for roi in cuts.rois])

    shown = given.values[method_of(plan).shown].mean(0, np.float32, keepdims=True)
    under, panels = as_greys(cuts.raw() or cut(shown)), list[Panel]()
    # The job's own is first, since a contact sheet shows the first.
    for threshold in [own.threshold, *method_of(plan).other_thresholds()]:
        settings = own.model_copy(update={"threshold": threshold})
        config = plan.config.model_copy(update={"segment": settings})
        method = method_of(part.model_copy(update={"config": config}))
        method.load_code(sources, device_here(config.workers))
        try:
            labels = method.segment_whole(given)
        except StopRunError as error:
            raise RefusedError(str(error)) from error
        except Exception as error:
            if not own.runs_code:
                raise
            raise RefusedError(
                f"The function of segment.factory fails: {describe(error)}"
            ) from error
        ids, sizes = np.unique(labels[labels > 0], return_counts=True)
        alarm = None if sizes.size else "no objects"
        if sizes.max(initial=0) > _LARGEST_PLAUSIBLE_SHARE * labels.size:
            alarm = "one object fills it"
        are_points = sizes.max(initial=0) == 1
        sections = [section[0] for section in cut(labels[np.newaxis])]
        for axis, roi in enumerate(cuts.rois) if are_points else ():  # few lie in the very section
            near = Coordinate(n * (each == axis) for each, n in enumerate(method.context))
            sections[axis] = labels[slices_of(roi.grow(near, near).intersect(box), box)].max(axis)
        title = f"threshold {threshold:g}" + ("" if panels else ", as set")
        panels.append(
            Panel(
                title if own.has_threshold else own.method,
                f"{len(ids):,} object(s)",
                alarm,
                [ids.searchsorted(section, "right") for section in sections],
                (0, len(ids)),
                "points" if are_points else "objects",
                cuts.inside,
                under,
            )
        )
    note = f"Only {list(box.shape[-plan.ndim :])} voxels around it are segmented."
    return TaskPreview(panels, [("Note", note)])
