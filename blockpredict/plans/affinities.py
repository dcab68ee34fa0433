"""Which channels of an output are affinities, by `model.neighborhood`."""

import itertools
from collections.abc import Sequence

from blockpredict.config import ModelConfig
from blockpredict.plans.geometry import Triple, triple


def offsets_in_3d(settings: ModelConfig) -> list[Triple]:
    """Return the offset of each of the model's affinity channels, in z, y, x."""
    return [triple([0, *offset][-3:]) for offset in settings.neighborhood]


def stored_neighborhood(
    settings: ModelConfig, channels: Sequence[int], ndim: int
) -> list[list[int]]:
    """Return the offsets of an output's first channels, up to one that is not an affinity."""
    offsets = offsets_in_3d(settings)
    leading = itertools.takewhile(lambda channel: channel < len(offsets), channels)
    return [list(offsets[channel][-ndim:]) for channel in leading]
