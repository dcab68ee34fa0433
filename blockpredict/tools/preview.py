"""Computes two sections through one voxel, to check a job before it runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from funlib.geometry import Coordinate, Roi
from numpy.typing import NDArray

from blockpredict.config import Padding, key_of
from blockpredict.errors import RefusedError, VolumeError, describe
from blockpredict.geometry.blocks import Triple, triple
from blockpredict.geometry.grid import Placed, axis_maps
from blockpredict.jobs.job import Job, Jobs
from blockpredict.jobs.masking import masked_blocks
from blockpredict.plans import Plan
from blockpredict.tasks.panels import Cuts, Panel, Sections, as_sections
from blockpredict.tasks.sampling import centre_of_work, region_around
from blockpredict.tasks.task import task_named
from blockpredict.tools.earlier_steps import EarlierSteps
from blockpredict.tools.input_panels import input_panels
from blockpredict.volumes.sources import Sources
from blockpredict.volumes.volume import Volume

_SIDE = 256  # voxels of the input or the output, whichever are finer
_FEWEST_OUTPUTS = 16
_STRIP_SHARE = 0.25  # of the width


@dataclass(frozen=True)
class Preview:
    """The panels and remarks of a preview, and the geometry needed to draw them."""

    at: tuple[int, ...]  # a voxel of the first input
    extents: list[tuple[float, float]]  # height and width of each section, in `units`
    finest: float  # the shortest side of a voxel in xy, in `units`
    crossing: tuple[float, float]  # how far down each section the other one lies, from 0 to 1
    units: str | None
    panels: list[Panel]
    remarks: list[tuple[str, str]]  # "Warning" or "Note", and its text


def make_preview(jobs: Jobs, job: Job, at: Sequence[int] | None) -> Preview:
    """Compute the sections through input voxel `at`, or through the middle. Writes nothing."""
    with EarlierSteps(jobs, job) as earlier:
        plan, sources = earlier.planned()
        return _preview(plan, sources.at(plan, 0), at, earlier)


def _preview(
    plan: Plan, sources: Sources, at: Sequence[int] | None, earlier: EarlierSteps
) -> Preview:
    if at is None:
        centre = centre_of_work(plan, sources, masked_blocks(plan, sources))
    else:
        centre = _output_voxel(plan, at)
    box, mask = _box(plan, centre), sources.mask_on(plan)
    rois = [_flattened(box, axis, centre) for axis in ((0, 1) if box.shape[0] > 1 else (0,))]
    inside = [mask.read(roi + plan.corner) if mask else np.ones(roi.shape, bool) for roi in rois]
    if not inside[0].any():
        raise RefusedError(
            f"The mask is 0 all around --at {list(at or ())}, so nothing is predicted there. "
            "Give a voxel inside the mask, or leave --at out."
        )
    panels, remarks = list[Panel](), [("Warning", text) for text in _reading_warnings(plan)]
    raws = [
        as_sections([_input_under(plan, sources, index, roi) for roi in rois])
        for index in range(len(plan.inputs))
    ]

    def raw_data() -> Sections | None:
        if (volume := earlier.raw_behind(sources.inputs[0])) is None:
            return None
        return as_sections([_voxels_under(plan, roi, volume, volume.info) for roi in rois])

    own = task_named(plan.task).preview(
        plan, sources, Cuts(box, rois, as_sections(inside), raw_data)
    )
    for index, (source, raw) in enumerate(zip(plan.inputs, raws, strict=True)):
        key = key_of("input", index, len(plan.inputs))
        made, said = input_panels(key, source, raw, own.needs_usual_range)
        panels, remarks = panels + made, remarks + said

    depth, height, width = np.multiply(box.shape, plan.voxel_size).tolist()
    z, y, _ = ((np.subtract(centre, box.offset) + 0.5) / box.shape).tolist()
    return Preview(
        at=tuple(at or _input_voxel(plan, centre)),
        extents=[(height, width), (depth, width)][: len(rois)],
        finest=min(*plan.voxel_size[1:], *plan.inputs[0].info.voxel_size[1:]),
        crossing=(y, z),
        units=plan.units,
        panels=[*panels, *own.panels],
        remarks=[*remarks, *own.remarks],
    )


def _reading_warnings(plan: Plan) -> Iterator[str]:
    for source in filter(None, [*plan.inputs, plan.mask]):
        yield from source.info.warnings


def _input_voxel(plan: Plan, voxel: Sequence[int]) -> list[int]:
    """Return the voxel of the first input, as it is given, under an output voxel's centre."""
    rows = zip(voxel, axis_maps(plan.inputs[0].info.as_given, plan), strict=True)
    found = [min(max(int(m.start + (2 * v + 1) * m.ratio / 2), 0), m.length - 1) for v, m in rows]
    return found[-plan.ndim :]


def _output_voxel(plan: Plan, at: Sequence[int]) -> Triple:
    names = ",".join("zyx"[-plan.ndim :])
    if len(at) != plan.ndim:
        raise RefusedError(f"--at is {list(at)}, but the input is {plan.ndim}D. Give {names}.")
    maps = axis_maps(plan.inputs[0].info.as_given, plan)
    rows = list(zip(maps, plan.shape, strict=True))[-plan.ndim :]
    first = [max(math.floor(m.start), 0) for m, _ in rows]
    last = [min(math.ceil(m.start + size * m.ratio), m.length) - 1 for m, size in rows]
    if not all(low <= n <= high for low, n, high in zip(first, at, last, strict=True)):
        raise RefusedError(
            f"--at is {list(at)}, outside the region to predict. Give {names} in voxels of the "
            f"input, from {first} to {last}."
        )
    voxel = [
        min(max(int((2 * (n - m.start) + 1) / (2 * m.ratio)), 0), size - 1)
        for n, (m, size) in zip(at, rows, strict=True)
    ]
    return triple([0, *voxel][-3:])


def _box(plan: Plan, centre: Triple) -> Roi:
    """Return the region of the output that the two sections are cut from."""
    sides = [round(_SIDE / each.ratio) for each in axis_maps(plan.inputs[0].info, plan)]
    shape = [min(max(side, _FEWEST_OUTPUTS), _SIDE) for side in sides]
    width = min(shape[2], plan.shape[2]) * plan.voxel_size[2]
    shape[0] = min(max(round(width * _STRIP_SHARE / plan.voxel_size[0]), 3), shape[0])
    return region_around(plan, centre, shape)


def _flattened(box: Roi, axis: int, centre: Triple) -> Roi:
    offset, shape = list(box.offset), list(box.shape)
    offset[axis], shape[axis] = centre[axis], 1
    return Roi(offset, shape)


def _input_under(plan: Plan, sources: Sources, index: int, roi: Roi) -> NDArray[Any]:
    volume, origin = sources.inputs[index], plan.inputs[index].origin
    return _voxels_under(
        plan, roi, volume, plan.inputs[0].info, origin, plan.config.input[index].pad
    )


def _voxels_under(
    plan: Plan,
    roi: Roi,
    volume: Volume,
    grid: Placed,
    origin: Triple = (0, 0, 0),
    pad: Padding = "zeros",
) -> NDArray[Any]:
    """Read the raw values that cover `roi` of the output, on the finer of the two grids.

    Voxel 0 of `grid` is at `origin` in the volume.
    """
    indices, maps = [], axis_maps(grid, plan)
    for begin, size, each in zip(roi.offset, roi.shape, maps, strict=True):
        parts = math.ceil(each.ratio) if size > 1 else 1
        centres = begin + (np.arange(size * parts) + 0.5) / parts
        indices.append((float(each.start) + centres * float(each.ratio)).astype(int))
    needed = Roi([i[0] for i in indices], [i[-1] + 1 - i[0] for i in indices])
    try:
        raw = volume.read_padded(needed + Coordinate(origin), pad)
    except Exception as error:
        raise VolumeError(
            f"{volume.key}: the voxels {needed} can't be read: {describe(error)}\n"
            "Repair them, or look elsewhere with --at."
        ) from error
    return raw[:, *np.ix_(*(i - i[0] for i in indices))]
