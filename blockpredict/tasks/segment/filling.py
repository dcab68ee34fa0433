"""`segment.fill`: growing the numbered objects into unlabelled voxels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockpredict.geometry.blocks import Triple


def filled(labels: NDArray[Any], inside: NDArray[np.bool_] | None, reach: Triple) -> NDArray[Any]:
    """Return the labels after each step has given a free voxel its smallest labelled neighbour.

    `labels` are unsigned. `reach` has the number of steps for each axis that they grow along, or 0.
    """
    if not any(reach):
        return labels
    is_free = labels == 0
    is_labelled = np.pad(~is_free, 1).ravel()
    is_free = np.pad(is_free if inside is None else is_free & inside, 1).ravel()
    grown = np.pad(labels, 1)
    lowered = grown.ravel()
    lowered -= 1  # 0 wraps to the largest value, which no neighbour takes
    strides = [n // grown.itemsize for n, steps in zip(grown.strides, reach, strict=True) if steps]
    offsets = [sign * stride for stride in strides for sign in (-1, 1)]
    touches = np.zeros_like(is_free)
    for offset in offsets:
        touches |= np.roll(is_labelled, offset)
    front = np.flatnonzero(touches & is_free)
    is_free[front] = False
    for _ in range(max(reach)):
        smallest, following = lowered[front], []
        for offset in offsets:
            neighbours = front + offset
            np.minimum(smallest, lowered[neighbours], out=smallest)
            following.append(neighbours[is_free[neighbours]])
            is_free[following[-1]] = False
        lowered[front], front = smallest, np.concatenate(following)
    lowered += 1
    return grown[1:-1, 1:-1, 1:-1]
