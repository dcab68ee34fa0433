"""The fragments of `agglomerate`: a block's basins of steepest ascent, and their graph."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from funlib.geometry import Roi
from numpy.typing import NDArray
from scipy import ndimage

from blockpredict.geometry.blocks import slices_of
from blockpredict.tasks.segment.contacts import COUNT, NUMBER, TOTAL, U, V, rank_of_mean
from blockpredict.tasks.segment.fragments import Fragments, Integers, Labels
from blockpredict.tasks.segment.kernels.agglomeration import agglomerate
from blockpredict.tasks.segment.kernels.compiling import compiled
from blockpredict.tasks.segment.kernels.groups import root_of
from blockpredict.tasks.segment.kernels.region_graph import new_table, pool_into, slot_of

Bytes = NDArray[np.uint8]
# A voxel links in one of six directions: -z, -y, -x, +x, +y, +z, by rising index of the neighbour.
# So d goes down axis d, and 5 - d goes up it.
_OUTSIDE, _SUMMIT = 6, 7


def basin_fragments(
    weights: Bytes,
    read: Roi,
    block: Roi,
    volume_shape: tuple[int, ...],
    edge_axes: Sequence[int],
    smooth: int,
    per_section: bool,
) -> Fragments:
    """Cut a block into its parts of the basins, and make the merges that no other block affects.

    `weights[d]` has the weight of the edge from each voxel of `read` to the next along axis d.
    `read` is the block with 3 + `smooth` voxels around it, as far as the volume has them.
    """
    axes = [d for d in edge_axes if volume_shape[d] > 1 and not (per_section and d == 0)]
    is_used = np.isin(np.arange(3), axes)
    links, firm = np.empty((2, *read.shape), np.uint8)
    _find_firm_edges(weights, is_used, firm)
    _link(_heights(weights, axes, smooth), firm, links)
    inner = slices_of(block, read)
    labels = np.arange(block.size, dtype=np.int32)
    count = _label_basins(links[inner].ravel(), firm[inner].ravel(), np.array(block.shape), labels)
    labels = labels.reshape(block.shape)
    fragments = Fragments.of(labels, count, block, volume_shape)
    own = np.ascontiguousarray(weights[:, *inner])
    has_edges = np.isin(np.arange(3), edge_axes)
    place = np.array(block.begin), np.array(volume_shape)
    rows, found = 2 * count + 16, -1
    while found < 0:
        rows *= 4
        graph = np.empty((rows, 5), np.int64)
        found = _find_graph(labels, own, has_edges, *place, graph, new_table(rows))
    frozen = np.zeros(count + 1, bool)
    for axis in edge_axes:
        if block.begin[axis] > 0:
            frozen[fragments.tables[f"low{axis}"]] = True
        if block.end[axis] < volume_shape[axis]:
            frozen[fragments.tables[f"high{axis}"]] = True
            last = inner[axis].stop - 1
            face, beyond = ((*inner[:axis], n, *inner[axis + 1 :]) for n in (last, last + 1))
            here, there = links[face], links[beyond]
            firm_for_both = (firm[face] >> (5 - axis)) & (firm[beyond] >> axis) & 1
            both_summits = (here == _SUMMIT) & (there == _SUMMIT) & (firm_for_both == 1)
            fragments.tables[f"joined{axis}"] = (here == 5 - axis) | (there == axis) | both_summits
            fragments.tables[f"weights{axis}"] = own[axis].take(-1, axis)
    merges, left = agglomerate(graph[:found], frozen, rank_of_mean(Fraction(0)))
    fragments.tables |= {"merges": merges, "contacts": left}
    return fragments


def _heights(weights: Bytes, axes: Sequence[int], smooth: int) -> NDArray[Any]:
    """Return each voxel's height, or -1 for background. The outer voxels of `read` are wrong."""
    heights = np.zeros(weights.shape[1:], np.int32)
    for axis in axes:
        edges, sums = np.moveaxis(weights[axis], axis, 0)[:-1], np.moveaxis(heights, axis, 0)
        sums[:-1] += edges
        sums[1:] += edges
        sums[0] += edges[0]
        sums[-1] += edges[-1]
    background = heights == 0
    for axis in axes if smooth else ():
        ndimage.correlate1d(heights, np.ones(2 * smooth + 1), axis, heights, "nearest")
    heights[background] = -1
    return heights


@compiled
def _find_firm_edges(weights: Bytes, is_used: NDArray[np.bool_], firm: Bytes) -> None:
    """Set a voxel's bit for each direction whose edge is at least half as strong as its best."""
    depth, rows, columns = firm.shape
    for z in range(depth):
        for y in range(rows):
            for x in range(columns):
                edges = (  # -1 where there is none
                    np.int64(weights[0, z - 1, y, x]) if is_used[0] and z > 0 else -1,
                    np.int64(weights[1, z, y - 1, x]) if is_used[1] and y > 0 else -1,
                    np.int64(weights[2, z, y, x - 1]) if is_used[2] and x > 0 else -1,
                    np.int64(weights[2, z, y, x]) if is_used[2] and x + 1 < columns else -1,
                    np.int64(weights[1, z, y, x]) if is_used[1] and y + 1 < rows else -1,
                    np.int64(weights[0, z, y, x]) if is_used[0] and z + 1 < depth else -1,
                )
                strongest, bits = max(max(edges), 0), 0
                for direction in range(6):
                    bits |= int(2 * edges[direction] >= strongest) << direction
                firm[z, y, x] = bits


@compiled
def _link(heights: NDArray[Any], firm: Bytes, links: Bytes) -> None:
    """Set the direction of each voxel's highest neighbour across a firm edge, if it is higher."""
    depth, rows, columns = heights.shape
    for z in range(depth):
        for y in range(rows):
            for x in range(columns):
                best, link, bits = heights[z, y, x], _SUMMIT, firm[z, y, x]
                if best < 0:
                    links[z, y, x] = _OUTSIDE
                    continue
                if bits & 1 and heights[z - 1, y, x] > best:
                    best, link = heights[z - 1, y, x], 0
                if bits & 2 and heights[z, y - 1, x] > best:
                    best, link = heights[z, y - 1, x], 1
                if bits & 4 and heights[z, y, x - 1] > best:
                    best, link = heights[z, y, x - 1], 2
                if bits & 8 and heights[z, y, x + 1] > best:
                    best, link = heights[z, y, x + 1], 3
                if bits & 16 and heights[z, y + 1, x] > best:
                    best, link = heights[z, y + 1, x], 4
                if bits & 32 and heights[z + 1, y, x] > best:
                    link = 5
                links[z, y, x] = link


@compiled
def _label_basins(flat: Bytes, firm: Bytes, shape: Integers, parents: Labels) -> int:
    """Label the sets of voxels that are linked within the block, and count them.

    `parents` has each voxel's own index at first, and its label in the end.
    """
    voxel, section = 0, shape[1] * shape[2]
    for z in range(shape[0]):
        for y in range(shape[1]):
            for x in range(shape[2]):
                own = flat[voxel]
                for axis in range(3):
                    if (z, y, x)[axis] == 0:
                        continue
                    before = voxel - (section, shape[2], 1)[axis]
                    other = flat[before]
                    is_firm = (firm[voxel] >> axis) & (firm[before] >> (5 - axis)) & 1
                    summits = own == _SUMMIT and other == _SUMMIT and is_firm == 1
                    if own == axis or other == 5 - axis or summits:
                        one, two = root_of(parents, voxel), root_of(parents, before)
                        parents[max(one, two)] = min(one, two)
                voxel += 1
    count = 0
    for voxel in range(flat.size):  # a parent comes first, so it has its label already
        if flat[voxel] == _OUTSIDE:
            parents[voxel] = 0
        elif parents[voxel] == voxel:
            count += 1
            parents[voxel] = count
        else:
            parents[voxel] = parents[parents[voxel]]
    return count


@compiled
def _find_graph(
    labels: Labels,
    weights: Bytes,
    has_edges: NDArray[np.bool_],
    begin: Integers,
    volume_shape: Integers,
    graph: Integers,
    table: Integers,
) -> int:
    """Fill in the graph's edges within a block. Return their number, or -1 if they don't fit."""
    count = 0
    depth, rows, columns = labels.shape
    for z in range(depth):
        for y in range(rows):
            row_start = ((begin[0] + z) * volume_shape[1] + begin[1] + y) * volume_shape[2]
            for x in range(columns):
                u: Any = np.int64(labels[z, y, x])
                for axis in range(3):
                    k, j, i = z + (axis == 0), y + (axis == 1), x + (axis == 2)
                    if u == 0 or k == depth or j == rows or i == columns or not has_edges[axis]:
                        continue
                    v: Any = np.int64(labels[k, j, i])
                    if v == 0 or v == u:
                        continue
                    number = 3 * (row_start + begin[2] + x) + axis
                    slot = slot_of(table, graph, u, v)
                    if table[slot] < 0:
                        if count == len(graph):
                            return -1
                        graph[count, U], graph[count, V] = u, v
                        graph[count, TOTAL] = graph[count, COUNT] = 0
                        graph[count, NUMBER] = number
                        table[slot] = count
                        count += 1
                    pool_into(graph, table[slot], weights[axis, z, y, x], 1, number)
    return count
