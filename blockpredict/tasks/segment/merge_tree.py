"""The record of an agglomeration, from which any threshold's objects follow at once."""

import bisect
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from blockpredict.tasks.segment.fragments import COUNT, TOTAL, Integers, U, V


@dataclass(frozen=True)
class MergeTree:
    """Every merge down to a threshold of 0, in order.

    Their means never rise, since a pooled edge's lies between those of its parts. So the merges
    of any higher threshold are the first of these.
    """

    basins: Integers  # of each fragment
    merges: Integers  # an edge's columns up to COUNT, where U has become part of V

    def roots(self, threshold: Fraction) -> Integers:
        """Return, for each fragment, a basin that stands for its object."""
        count = bisect.bisect_left(
            self.merges, True, key=lambda row: int(row[TOTAL]) <= threshold * int(row[COUNT])
        )
        parents = np.arange(len(self.basins))
        parents[self.merges[:count, U]] = self.merges[:count, V]
        while not np.array_equal(higher := parents[parents], parents):
            parents = higher
        return parents[self.basins]
