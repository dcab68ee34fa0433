"""Which channels of an output are affinities."""

import itertools
from collections.abc import Sequence

from blockpredict.geometry.blocks import Triple

Offsets = tuple[Triple, ...]  # of the first channels of one of the model's results, in z, y, x


def stored_neighborhood(offsets: Offsets, channels: Sequence[int], ndim: int) -> list[list[int]]:
    """Return the offsets of an output's first channels, up to one that is not an affinity."""
    leading = itertools.takewhile(lambda channel: channel < len(offsets), channels)
    return [list(offsets[channel][-ndim:]) for channel in leading]
