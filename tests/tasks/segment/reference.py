"""Slow whole-volume references for the definitions in docs/reference/config.md.

A voxel's index is its place in C order. Objects count from 1 in the order of their smallest
index; 0 is background.
"""

import heapq
from fractions import Fraction

import numpy as np
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def _ends(axis):
    """Slices for the lower and the upper voxel of every edge along an axis."""
    before = (slice(None),) * axis
    return (*before, slice(None, -1)), (*before, slice(1, None))


def _canonical(labels, min_size=0):
    names, first, where, sizes = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    kept = np.flatnonzero((names != 0) & (sizes >= min_size))
    ids = np.zeros(len(names), np.uint64)
    ids[kept[np.argsort(first[kept])]] = np.arange(1, len(kept) + 1)
    return ids[where].reshape(labels.shape)


def components(values, threshold, min_size=0):
    """The face-connected objects of `values > threshold` with at least `min_size` voxels."""
    return _canonical(ndimage.label(np.asarray(values, np.float64) > threshold)[0], min_size)


def _edge_weights(affinities, sign):
    """For each axis, the weights of the edges inside the volume, placed at their lower voxel."""
    if affinities.dtype != np.uint8 or len(affinities) != affinities.ndim - 1:
        raise ValueError("affinities must be uint8, with one channel for each axis")
    return [a[_ends(d)[sign < 0]].astype(np.int64) for d, a in enumerate(affinities)]


def fragments(affinities, sign=-1, smooth=0, per_section=False):
    """Basins of steepest ascent along firm edges. Channel d joins v to v + sign on axis d."""
    weights, shape = _edge_weights(affinities, sign), affinities.shape[1:]
    axes = [d for d in range(int(per_section), len(shape)) if shape[d] > 1]
    height = np.zeros(shape, np.int64)
    for d in axes:
        padded = np.pad(weights[d], [(int(k == d),) * 2 for k in range(len(shape))], mode="edge")
        height += sum(padded[end] for end in _ends(d))
    inside = height > 0
    for d in axes:
        height = ndimage.correlate1d(height, np.ones(2 * smooth + 1), d, mode="nearest")

    strongest = np.zeros(shape, np.int64)
    for d in axes:
        for end in _ends(d):
            np.maximum(strongest[end], weights[d], out=strongest[end])

    index = np.arange(height.size).reshape(shape)
    best, target = height.copy(), index.copy()
    by_rising_index = [(d, *_ends(d)[::-1]) for d in axes] + [(d, *_ends(d)) for d in axes[::-1]]
    for d, here, there in by_rising_index:
        firm = 2 * weights[d] >= strongest[here]
        higher = inside[here] & inside[there] & firm & (height[there] > best[here])
        best[here][higher], target[here][higher] = height[there][higher], index[there][higher]
    summit = inside & (target == index)
    links = [(index.ravel(), target.ravel())]
    for d in axes:
        lower, upper = _ends(d)
        firm = 2 * weights[d] >= np.maximum(strongest[lower], strongest[upper])
        both = summit[lower] & summit[upper] & firm
        links.append((index[lower][both], index[upper][both]))
    u, v = map(np.concatenate, zip(*links, strict=True))
    graph = coo_array((np.ones(len(u), bool), (u, v)), shape=(index.size, index.size))
    return _canonical((connected_components(graph, directed=False)[1].reshape(shape) + 1) * inside)


def _pooled(a, b):
    return a[0] + b[0], a[1] + b[1], min(a[2], b[2])


def agglomerate(affinities, threshold, min_size=0, sign=-1, smooth=0, per_section=False):
    """Joins fragments while their score is above `threshold`, in stored units (0 to 255)."""
    labels = fragments(affinities, sign, smooth, per_section)
    index = np.arange(labels.size).reshape(labels.shape)
    names, where = np.unique(labels, return_inverse=True)
    graph = {name: {} for name in names.tolist()}  # each is (sum, count, smallest edge number)
    for d, weights in enumerate(_edge_weights(affinities, sign)):
        u, v = (labels[end] for end in _ends(d))
        number = index[_ends(d)[0]] * labels.ndim + d
        cut = (u != v) & (u != 0) & (v != 0)
        for a, b, weight, n in zip(
            *(x[cut].tolist() for x in (u, v, weights, number)), strict=True
        ):
            so_far = graph[a].get(b, (0, 0, n))
            graph[a][b] = graph[b][a] = _pooled(so_far, (weight, 1, n))

    queue, merges = [], []

    def offer(a, b):
        total, count, number = edge = graph[a][b]
        if Fraction(total, count) > threshold:
            heapq.heappush(queue, (-Fraction(total, count), number, a, b, edge))

    for a, b in [(u, v) for u in graph for v in graph[u] if u < v]:
        offer(a, b)
    while queue:
        _, _, a, b, edge = heapq.heappop(queue)
        if graph.get(a, {}).get(b) != edge:
            continue
        if len(graph[a]) < len(graph[b]):  # only for speed
            a, b = b, a
        merges.append((a, b))
        for c, moved in graph.pop(b).items():
            del graph[c][b]
            if c != a:
                so_far = graph[a].get(c, (0, 0, moved[2]))
                graph[a][c] = graph[c][a] = _pooled(so_far, moved)
                offer(a, c)

    root = {name: name for name in names.tolist()}
    for a, b in reversed(merges):
        root[b] = root[a]
    table = np.array(list(root.values()), np.uint64)
    return _canonical(table[where].reshape(labels.shape), min_size)


def seeded(foreground, boundary, threshold, seed_below, steps, min_seed=0, min_size=0):
    """Gives each foreground voxel the seed with the cheapest path of at most `steps` steps."""
    if boundary.dtype != np.uint8:
        raise ValueError("boundary must be uint8")
    inside = np.asarray(foreground, np.float64) > threshold
    labels = components(inside & (boundary < seed_below), 0, min_seed)
    toll = boundary.astype(np.int64) + 1
    cost = np.where(labels != 0, 0, 2**62)
    for _ in range(steps):
        old_cost, old_labels = cost.copy(), labels.copy()
        for d in range(labels.ndim):
            for here, there in (_ends(d), _ends(d)[::-1]):
                bid, name = old_cost[there] + toll[here], old_labels[there]
                tie = (bid == cost[here]) & (name < labels[here])
                wins = inside[here] & ((bid < cost[here]) | tie)
                cost[here][wins], labels[here][wins] = bid[wins], name[wins]
    return _canonical(labels, min_size)


def filled(labels, steps, inside):
    """Each step gives an unlabelled voxel inside the mask its smallest labelled neighbour."""
    none, cross = int(labels.max()) + 1, ndimage.generate_binary_structure(labels.ndim, 1)
    for _ in range(steps):
        near = ndimage.minimum_filter(np.where(labels == 0, none, labels), footprint=cross)
        labels = np.where((labels == 0) & inside & (near != none), near, labels)
    return labels
