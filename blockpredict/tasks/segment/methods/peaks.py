"""`method: peaks`."""

import numpy as np
from pydantic import NonNegativeInt

from blockpredict.config import SegmentConfig
from blockpredict.config.fields import OneOrList
from blockpredict.errors import ConfigError
from blockpredict.geometry.blocks import Triple, slices_of, triple
from blockpredict.tasks.segment.block_input import BlockInput
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.method import Method


class PeaksSettings(SegmentConfig):
    """For spots: each local maximum above the threshold is an object of one voxel.

    On a tie, the first voxel wins. Masked voxels and NaN hide no peak.
    """

    distance: OneOrList[NonNegativeInt] = 1
    """The radius within which a peak is the highest, in voxels, as one number or for each axis. Two
    numbers stay within a section."""


class Peaks(Method[PeaksSettings]):
    """An object is one voxel above the threshold that is the highest, or the first, in its box."""

    Settings = PeaksSettings

    def check(self, sample: InputSample) -> None:
        distance, ndim = self.settings.distance, self.plan.ndim
        if isinstance(distance, tuple) and len(distance) not in (2, ndim):
            raise ConfigError(
                f"segment.distance is {list(distance)}, but the input is {ndim}D. Give one number, "
                "or one for each axis."
            )
        if self.settings.min_size > 1:
            raise ConfigError("A peak is one voxel, so segment.min_size leaves none. Remove it.")
        sample.check_channels(1, "one channel")
        sample.check_is_no_class_map()

    @property
    def context(self) -> Triple:
        distance = self.settings.distance
        radii = (0, *distance)[-3:] if isinstance(distance, tuple) else (distance,) * 3
        return triple([min(r, n - 1) for r, n in zip(radii, self.plan.shape, strict=True)])

    def label_block(self, given: BlockInput) -> Fragments:
        from scipy import ndimage  # slow to import

        places = np.flatnonzero(given.above(0, self.settings.threshold))
        values = given.values[0].take(places)
        # Ranks settle ties, and are exact for every dtype, which scipy's filter is not.
        if given.normalization.scale[0] > 0:
            rising = places[::-1][values[::-1].argsort(kind="stable")]
        else:
            rising = places[values.argsort(kind="stable")][::-1]
        ranks = np.zeros(given.read.shape, np.min_scalar_type(len(rising)))
        ranks.put(rising, np.arange(1, len(rising) + 1))
        highest = ndimage.maximum_filter(ranks, [2 * r + 1 for r in self.context], mode="constant")
        own = slices_of(given.block, given.read)
        peaks = np.flatnonzero((ranks[own] == highest[own]) & (ranks[own] > 0))
        labels = np.zeros(given.block.shape, np.min_scalar_type(len(peaks)))
        labels.put(peaks, np.arange(1, len(peaks) + 1))
        voxels = np.unravel_index(peaks, labels.shape) + np.array(given.block.begin)[:, np.newaxis]
        names = np.ravel_multi_index(tuple(voxels), self.plan.shape)
        return Fragments.named(labels, np.asarray(names), given.block, self.plan.shape)
