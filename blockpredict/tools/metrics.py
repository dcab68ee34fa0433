"""Measures of agreement with true labels, added up piece by piece."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

THRESHOLDS = np.arange(1, 100) / 100
IOUS = (0.5, 0.75, 0.9)
_LEAST_ROWS_TO_POOL = 1_000_000


class Overlaps:
    """Counts the voxels that each true label shares with each predicted one."""

    def __init__(self) -> None:
        self._parts = [np.zeros((3, 0), np.int64)]
        self._unpooled = 0

    @staticmethod
    def count(truth: NDArray[Any], predicted: NDArray[Any]) -> NDArray[np.int64]:
        """Return the rows truth, prediction and voxels for two vectors of labels."""
        is_new = np.ones(len(truth), bool)
        is_new[1:] = (truth[1:] != truth[:-1]) | (predicted[1:] != predicted[:-1])
        starts = np.flatnonzero(is_new)  # runs are far fewer than voxels, and so faster to sort
        runs = [truth[starts], predicted[starts], np.diff(starts, append=len(truth))]
        return _pooled(np.stack([each.astype(np.int64) for each in runs]))

    def add(self, counted: NDArray[np.int64]) -> None:
        self._parts.append(counted)
        self._unpooled += counted.shape[1]
        if self._unpooled > max(self._parts[0].shape[1], _LEAST_ROWS_TO_POOL):
            self._parts, self._unpooled = [self._table()], 0

    @classmethod
    def apart(cls, images: Sequence["Overlaps"]) -> "Overlaps":
        """Join the counts of images in which equal labels are different objects."""
        joined, taken = cls(), 0
        for table in (each._table() for each in images):
            for labels in table[:2]:
                labels[:] = (np.unique(labels, return_inverse=True)[1] + taken + 1) * (labels != 0)
            joined.add(table)
            taken += table.shape[1]
        return joined

    def true_labels(self) -> NDArray[np.int64]:
        """Return the labels other than 0 that the truth has."""
        return np.setdiff1d(self._table()[0], 0)

    def object_errors(self) -> tuple[float, float, float]:
        """Return VOI split and merge in bits, and the adapted Rand error. True 0 is left out.

        Each predicted 0 is an object of one voxel. As one object they would merge all that they
        lie in, and if they were left out an empty prediction would be perfect.
        """
        table = self._table()
        truth, predicted, counts = table[:, table[0] != 0]
        voxels = counts.astype(np.float64)
        true_size = _size_of_each(truth, voxels)
        shared, predicted_size = (
            np.where(predicted, each, 1) for each in (voxels, _size_of_each(predicted, voxels))
        )
        split, merge = (
            float(voxels @ np.log2(size / shared) / voxels.sum())
            for size in (true_size, predicted_size)
        )
        pairs = voxels @ (true_size + predicted_size - 2)
        return split, merge, float(1 - 2 * voxels @ (shared - 1) / pairs) if pairs else 0.0

    def unlabelled(self) -> float:
        """Return the share of the true objects' voxels that are predicted as 0."""
        truth, predicted, voxels = self._table()
        return float(voxels[(truth != 0) & (predicted == 0)].sum() / voxels[truth != 0].sum())

    def matches(self) -> tuple[dict[float, float], dict[float, float]]:
        """Return F1 and average precision at each of `IOUS`. Each object has at most one match."""
        truth, predicted, voxels = self._table()
        union = sum(_size_of_each(each, voxels * 1.0) for each in (truth, predicted)) - voxels
        iou = voxels / union * (truth != 0) * (predicted != 0)
        objects = sum(len(np.setdiff1d(each, 0)) for each in (truth, predicted))
        f1, precision = {}, {}
        for least in IOUS:
            close = iou >= least
            # At exactly 0.5, both halves of an object may be close to it.
            matched = sum(len(np.unique(each[close])) for each in (truth, predicted)) - close.sum()
            f1[least], precision[least] = 2 * matched / objects, matched / (objects - matched)
        return f1, precision

    def dice_by_class(self) -> dict[int, float]:
        """Return Dice for each label other than 0 that either side has."""
        truth, predicted, voxels = self._table()
        return {
            label: float(
                2
                * voxels[(truth == label) & (predicted == label)].sum()
                / (voxels[truth == label].sum() + voxels[predicted == label].sum())
            )
            for label in np.setdiff1d(np.union1d(truth, predicted), 0).tolist()
        }

    def _table(self) -> NDArray[np.int64]:
        return _pooled(np.concatenate(self._parts, 1))


def _pooled(table: NDArray[np.int64]) -> NDArray[np.int64]:
    """Add up the columns that have the same two labels."""
    if not table.size:
        return table
    table = table[:, np.lexsort(table[:2])]
    starts = np.flatnonzero(np.append(True, (table[:2, 1:] != table[:2, :-1]).any(0)))
    return np.vstack([table[:2, starts], np.add.reduceat(table[2], starts)])


def _size_of_each(labels: NDArray[np.int64], voxels: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return for each row the voxels of all rows with its label."""
    _, groups = np.unique(labels, return_inverse=True)
    return np.asarray(np.bincount(groups, voxels)[groups], np.float64)


def threshold_counts(truth: NDArray[Any], probabilities: NDArray[Any]) -> NDArray[np.int64]:
    """Count false and true voxels, in a row each, by how many of `THRESHOLDS` they are above."""
    bins = len(THRESHOLDS) + 1
    places = THRESHOLDS.searchsorted(probabilities) + bins * (truth != 0)
    return np.bincount(places, minlength=2 * bins).reshape(2, bins)


def dice_by_threshold(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return Dice at each of `THRESHOLDS`, from the sum of `threshold_counts`."""
    false_above, true_above = counts[:, :0:-1].cumsum(1)[:, ::-1]
    sizes = false_above + true_above + counts[1].sum()
    return np.asarray(np.where(sizes, 2 * true_above / np.maximum(sizes, 1), 1.0))
