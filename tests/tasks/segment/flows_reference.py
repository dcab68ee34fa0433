"""`method: flows` and `stitch` on a whole volume, as the manual defines them, and flows to try."""

import itertools

import numpy as np
from scipy import ndimage


def cells(
    values, threshold=0, steps=200, reach=90, flow_error=0.4, min_size=15, stitch=None, inside=True
):
    """The labels of `values`, which are c, z, y, x."""
    flows, foreground = values[:-1] / np.float32(5), (values[-1] > threshold) & inside
    if len(flows) == 3:
        labels = _cells(flows, foreground, steps, reach, 0)
    else:
        labels = np.zeros(foreground.shape, int)
        for z, section in enumerate(foreground):
            found = _cells(flows[:, z], section, steps, reach, flow_error)
            labels[z] = np.where(found, found + labels.max(), 0)
    labels = numbered(labels * inside)
    return numbered(stitched(labels, stitch) if stitch else labels, min_size)


def numbered(labels, min_size=0):
    names, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
    kept = [names[i] for i in firsts.argsort() if names[i] and sizes[i] >= min_size]
    table = np.zeros(labels.max() + 1, int)
    table[kept] = range(1, len(kept) + 1)
    return table[labels]


def stitched(labels, threshold):
    """Link the labels of `numbered` sections."""
    result = labels.copy()
    for z in range(1, len(labels)):
        shared = np.zeros((labels.max() + 1,) * 2)
        np.add.at(shared, (labels[z - 1], labels[z]), 1)
        iou = shared / (shared.sum(0) + shared.sum(1, keepdims=True) - shared).clip(1)
        iou[0] = iou[:, 0] = 0
        for upper, lower in enumerate(iou.argmax(1)):
            if iou[upper, lower] > threshold and iou[:, lower].argmax() == upper:
                result[z][labels[z] == lower] = result[z - 1][labels[z - 1] == upper][0]
    return result


def _cells(flows, foreground, steps, reach, flow_error):
    ends = _ends(flows * foreground, np.array(foreground.nonzero()), steps, reach)
    counts = np.zeros(foreground.shape, int)
    np.add.at(counts, ends, 1)
    is_seed = (counts == ndimage.maximum_filter(counts, 5, mode="constant")) & (counts > 10)
    claims, labels = np.zeros((2, *counts.shape), int)
    for number, seed in enumerate(sorted(map(tuple, np.argwhere(is_seed)), key=counts.item), 1):
        grown = np.zeros_like(foreground)
        grown[seed] = True
        claims[ndimage.binary_dilation(grown, np.ones([3] * grown.ndim), 5, counts > 2)] = number
    labels[foreground] = claims[ends]
    labels = numbered(labels)
    shapes = {label: labels == label for label in range(labels.max(), 0, -1)}
    for label, shape in list(shapes.items()):
        if flow_error and _flow_error(shape, flows) > flow_error:
            labels[shapes.pop(label)] = 0
    for label, shape in shapes.items():
        labels[ndimage.binary_fill_holes(shape) & ~shape] = label
    return labels


def _ends(flows, starts, steps, reach):
    last = np.array(flows.shape[1:])[:, None] - 1
    low, high = np.maximum(-starts, -reach), np.minimum(last - starts, reach)
    gain = np.float32((last + 1) / last.clip(1))
    shift = np.float32((starts / last.clip(1) - 0.5) * (last > 0))
    flows = np.pad(flows, [(0, 0)] + [(0, 1)] * len(starts))
    moved = np.zeros(starts.shape, np.float32)
    for _ in range(steps):
        seen = moved * gain + shift if len(starts) == 3 else moved
        whole = np.floor(seen)
        at = starts + whole.astype(int)  # beyond either face are the zeros that `flows` ends in
        corners = itertools.product((0, 1), repeat=len(starts))
        near = [flows[:, *(at + np.c_[list(corner)])] for corner in corners]
        for weight in (seen - whole)[::-1]:
            near = [a + (b - a) * weight for a, b in zip(near[::2], near[1::2], strict=True)]
        moved = (moved + near[0]).clip(low, high).astype(np.float32)
    return tuple(starts + np.floor(moved).astype(int))


def _flow_error(shape, flows):
    (box,) = ndimage.find_objects(shape.astype(int))
    y, x = np.pad(shape[box], 1).nonzero()
    centre = ((x - x.mean()) ** 2 + (y - y.mean()) ** 2).argmin()
    heat = np.zeros((y.max() + 2, x.max() + 2))
    around = [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 1)]
    for _ in range(2 * sum(heat.shape)):
        heat[y[centre], x[centre]] += 1
        heat[y, x] = 1 / 9 * sum(heat[y + dy, x + dx] for dy, dx in around)
    own = np.array([heat[y + 1, x] - heat[y - 1, x], heat[y, x + 1] - heat[y, x - 1]])
    return ((own / (1e-60 + np.hypot(*own)) - flows[:, shape]) ** 2).sum(0).mean()


def noisy_flows(shape, axes, seed=0, radius=5, noise=2.0):
    """Flows and a logit, c, z, y, x, of balls that touch. Some have holes, or poor flows."""
    rng = np.random.default_rng(seed)
    count = max(2, int(np.prod(np.add(shape, radius)) / (2 * radius) ** 3))
    centres = rng.uniform(0, np.subtract(shape, 1), (count, 3))
    offsets = centres[:, :, None, None, None] - np.indices(shape)
    distances = np.linalg.norm(offsets, axis=1)
    nearest = distances.argmin(0)
    towards = np.take_along_axis(offsets, nearest[None, None], 0)[0, -axes:]
    flows = 5 * towards / np.linalg.norm(towards, axis=0).clip(1)
    flows += rng.normal(size=flows.shape) * rng.uniform(0, noise, count)[nearest]
    logit = np.where(rng.random(shape) < 0.02, -1, 2 * (radius - distances.min(0)))
    return np.concatenate([flows, logit[None]]).astype(np.float32)
