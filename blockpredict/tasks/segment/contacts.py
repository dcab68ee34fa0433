"""The contacts between fragments, and the order in which they merge."""

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from blockpredict.tasks.segment.fragments import Integers

# The columns of a region adjacency graph. A row is a contact: two fragments, then the sum, the
# count and the lowest number of the affinities between their voxels.
U, V, TOTAL, COUNT, NUMBER = range(5)
BYTES_PER_CONTACT = 256  # that a band may take for each of its own
NO_CONTACTS = np.zeros((0, 5), np.int64)
Rank = tuple[
    int, int, int
]  # the last three columns. Contacts rank by falling mean, then by number.


def rank_of_mean(mean: Fraction) -> Rank:
    """Return a rank between the contacts above this mean, from 0 to 255, and all others."""
    mean = mean.limit_denominator(2**48)
    return mean.numerator, mean.denominator, -1


def up_to(contacts: Integers, rank: Rank) -> NDArray[np.bool_]:
    """Return which contacts have this rank or a better one, exactly."""
    (total, count, number), totals, counts = rank, contacts[:, TOTAL], contacts[:, COUNT]
    lead = totals * count - total * counts  # it may wrap around, which is harmless if it is small
    if int(counts.max(initial=0)) * count > 2**54:
        rough = totals * float(count) - float(total) * counts
        lead = np.where(abs(rough) > 2.0**60, np.sign(rough), np.sign(lead))
    chosen: NDArray[np.bool_] = lead >= (contacts[:, NUMBER] > number)
    return chosen


def above(contacts: Integers, mean: Fraction) -> Integers:
    return contacts.compress(up_to(contacts, rank_of_mean(mean)), 0)
