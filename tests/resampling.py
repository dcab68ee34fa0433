"""Resampling a whole volume, by other means than the product's."""

import math
from fractions import Fraction

import numpy as np


def resample_whole(values, size, wanted, method="linear", shape=None):
    """Resample the last axes from one voxel size to another, with the same corner."""
    for axis in range(-len(size), 0):
        ratio = Fraction(str(wanted[axis])) / Fraction(str(size[axis]))
        count = shape[axis] if shape else math.ceil(values.shape[axis] / ratio)
        values = np.apply_along_axis(_row, axis, values.astype(float), ratio, count, method)
    return values


def _row(row, ratio, count, method):
    old, new = ratio.denominator, ratio.numerator
    centres = (2 * np.arange(count) + 1) * new
    if method == "nearest":
        return row[np.minimum(centres // (2 * old), len(row) - 1)]
    if ratio < 1:
        return np.interp(centres / (2 * old), np.arange(len(row)) + 0.5, row)
    fine = row.repeat(old)
    return np.array([fine[i * new : (i + 1) * new].mean() for i in range(count)])
