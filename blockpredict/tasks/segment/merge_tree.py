"""The record of an agglomeration, from which any threshold's objects follow at once."""

import bisect
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from blockpredict.tasks.segment.pieces import COUNT, ONE, OTHER, TOTAL, Integers


@dataclass(frozen=True)
class MergeTree:
    """Every merge down to a threshold of 0, in order.

    Their means never rise, since a pooled contact's lies between those of its parts. So the merges
    of any higher threshold are the first of these.
    """

    fragments: Integers  # of each piece
    merges: Integers  # a contact's columns up to COUNT, where ONE has become part of OTHER

    def roots(self, threshold: Fraction) -> Integers:
        """Return, for each piece, a fragment that stands for its object."""
        count = bisect.bisect_left(
            self.merges, True, key=lambda row: int(row[TOTAL]) <= threshold * int(row[COUNT])
        )
        parents = np.arange(len(self.fragments))
        parents[self.merges[:count, ONE]] = self.merges[:count, OTHER]
        while not np.array_equal(higher := parents[parents], parents):
            parents = higher
        return parents[self.fragments]
