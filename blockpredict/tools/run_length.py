"""Scoring objects against traced neurons: expected run length, merges and splits."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray

from blockpredict.config.quantities import format_list
from blockpredict.errors import RefusedError
from blockpredict.geometry.units import KNOWN_UNITS, canonical_unit, convert
from blockpredict.plans import OutputPlan, Plan
from blockpredict.tools.swc import Skeletons, roots_of
from blockpredict.volumes.mask import Mask

_SLACK = 1e-6  # of a voxel: a node on a face belongs to the later one
_READING_THREADS = 8
_OTHER_UNITS = "If they are in other units, give --skeleton-units."


def score_skeletons(
    skeletons: Skeletons,
    units: str | None,
    plan: Plan,
    output: OutputPlan,
    read: Callable[[Roi], NDArray[Any]],
    mask: Mask | None,
) -> dict[str, Any]:
    """Return the fields of a `Score`. Nodes outside the output or the mask are left out."""
    if output.values != "objects" or plan.time_count > 1:
        raise RefusedError(
            f"--skeletons needs the objects of one time point, and {output.path} holds something "
            "else. Score a `segment` step, with one `input.time`."
        )
    places = _in_voxels(skeletons.places, units, plan)
    voxels = np.floor(places + _SLACK).clip(-1, plan.shape).astype(np.int64)
    labels, inside = _labels_at(voxels, plan, output, read, mask)
    nodes = np.arange(len(voxels))
    parents = np.where(inside & inside[skeletons.parents], skeletons.parents, nodes)
    lengths = np.linalg.norm((places - places[parents]) * plan.voxel_size, axis=1)
    if not lengths.any():
        ends = skeletons.places.min(0), skeletons.places.max(0)
        output_ends = plan.offset, np.multiply(plan.shape, plan.voxel_size) + plan.offset
        own, its = (
            " to ".join(format_list(list(end)[::-1][: plan.ndim]) for end in each)
            for each in (ends, output_ends)
        )
        raise RefusedError(
            f"No edge of the skeletons lies in {output.path}{' and its mask' * bool(mask)}.\n"
            f"  skeletons: x, y, z from {own}\n  output:    {its} {plan.units or ''}\n"
            + _OTHER_UNITS
        )
    warnings = list(skeletons.warnings)
    if not inside.all():
        left_out = f"{np.count_nonzero(~inside):,} of {len(inside):,} nodes"
        warnings.append(f"{left_out} lie outside the output or its mask, and are left out.")
    if not units and (places <= np.divide(plan.shape, 4))[:, -2:].all():
        warnings.append(f"All nodes lie in one corner of the output. {_OTHER_UNITS}")
    fields = _run_lengths(labels, parents, lengths, skeletons.neurons)
    return {**fields, "nodes": int(inside.sum()), "units": plan.units, "warnings": warnings}


def _in_voxels(places: NDArray[np.float64], units: str | None, plan: Plan) -> NDArray[np.float64]:
    """Count from the output's corner. A 2D image ignores z."""
    if units == "voxels":
        places = places + 0.5 - plan.begin
    elif units and not (canonical_unit(units) in KNOWN_UNITS and plan.units):
        raise RefusedError(
            f"--skeleton-units is {units!r}. Give `voxels`; or a unit of length, such as nm or "
            "um, if the output has one."
        )
    else:
        places = (places * convert(1, units, plan.units) - plan.offset) / plan.voxel_size
    return np.asarray(places * [plan.ndim == 3, 1, 1])


def _labels_at(
    voxels: NDArray[np.int64],
    plan: Plan,
    output: OutputPlan,
    read: Callable[[Roi], NDArray[Any]],
    mask: Mask | None,
) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """Read each chunk that has a node once. Also return which nodes are in the output and mask."""
    labels = np.zeros(len(voxels), np.uint64)
    inside = np.asarray(((voxels >= 0) & (voxels < plan.shape)).all(1))
    chunks = np.ravel_multi_index((voxels[inside] // output.chunks).T, plan.shape)
    order = chunks.argsort()

    def look_up(nodes: NDArray[np.int64]) -> None:
        own = voxels[nodes]
        box = Roi(own.min(0), np.ptp(own, axis=0) + 1)
        at = tuple((own - box.begin).T)
        if mask:
            inside[nodes] = mask.read(box + plan.corner)[at]
        labels[nodes] = read(box)[0][at] * inside[nodes]

    groups = np.split(np.flatnonzero(inside)[order], np.flatnonzero(np.diff(chunks[order])) + 1)
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        list(pool.map(look_up, filter(len, groups)))
    return labels, inside


def _run_lengths(
    labels: NDArray[np.uint64],
    parents: NDArray[np.int64],
    lengths: NDArray[np.float64],
    neurons: NDArray[np.int64],
) -> dict[str, Any]:
    """Each node stands for the edge to its parent. See Januszewski et al. 2018."""
    trees, count, is_labelled = roots_of(parents), len(labels), labels != 0
    objects = np.unique(labels, return_inverse=True)[1]
    neurons_in = np.bincount(
        np.unique((objects * count + neurons)[is_labelled]) // count, None, count
    )
    pairs, runs = np.unique(trees * count + objects, return_inverse=True)
    objects_on = np.bincount(pairs[np.unique(runs[is_labelled])] // count)
    is_right = is_labelled & (labels == labels[parents]) & (neurons_in[objects] == 1)
    return {
        "erl": np.square(np.bincount(runs, lengths * is_right)).sum() / lengths.sum(),
        "max_erl": np.square(np.bincount(trees, lengths)).sum() / lengths.sum(),
        "merges": int((neurons_in - 1).clip(0).sum()),
        "splits": int((objects_on - 1).clip(0).sum()),
    }
