"""`method: seeded`."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeInt

from blockpredict.config import SegmentConfig
from blockpredict.errors import require_extra
from blockpredict.geometry.blocks import slices_of
from blockpredict.tasks.segment.block_input import BlockInput, fraction
from blockpredict.tasks.segment.fragments import Fragments
from blockpredict.tasks.segment.input_sample import InputSample
from blockpredict.tasks.segment.merging import FragmentTables, merge_touching
from blockpredict.tasks.segment.method import Method
from blockpredict.tasks.segment.numbering import Objects
from blockpredict.tasks.segment.stages import Pass

_FOREGROUND, _BOUNDARY = range(2)


class SeededSettings(SegmentConfig):
    """For objects that touch, given foreground and boundary: seeds grow through the foreground.

    Foreground is the first channel above `threshold`, and seeds are its components whose boundary
    is below `seed_below`. Each foreground voxel takes the seed that it reaches most cheaply in at
    most `steps` steps through foreground, on a tie the first, or else stays 0. A step costs 1 plus
    the boundary value, from 0 to 255, of the voxel that it enters.
    """

    later_keys = frozenset({"steps", "min_seed"})

    seed_below: Annotated[float, Field(gt=0, le=1)] = 0.3
    """Seeds are where the boundary is below this."""
    steps: Annotated[int, Field(ge=0, le=256)] = 16
    """How many voxels a seed can grow, up to 256."""
    min_seed: NonNegativeInt = 0
    """Seeds of fewer voxels are dropped."""


class Seeded(Method[SeededSettings]):
    """Finds the seeds of the whole volume, and then grows them through the foreground."""

    Settings = SeededSettings

    def check(self, sample: InputSample) -> None:
        require_extra("numba", "segment")
        sample.check_channels(2, "two channels: foreground, then boundary")
        sample.check_probabilities([_BOUNDARY])

    def passes(self) -> list[Pass]:
        steps = self.settings.steps
        return [
            Pass("seeds", self.context, self.label_block, "join", self.merge),
            Pass("grow", (steps, steps, steps), self._grow, "merge", self._merge_by_seed),
        ]

    def label_block(self, given: BlockInput) -> Fragments:
        limit = math.ceil(255 * fraction(self.settings.seed_below))
        chosen = given.above(_FOREGROUND, self.settings.threshold)
        chosen &= given.as_uint8(_BOUNDARY, is_boundary=True) < limit
        return Fragments.connected(chosen, given.block, self.plan.shape)

    def merge(self, fragments: FragmentTables) -> Objects:
        return merge_touching(fragments, self.settings.min_seed)

    def _grow(self, given: BlockInput) -> Fragments:
        """Grow the seeds within a block and its context. A fragment is what one seed reaches."""
        from blockpredict.tasks.segment.kernels.growing import grow

        seeds, settings = given.earlier, self.settings
        assert seeds is not None
        foreground = given.above(_FOREGROUND, settings.threshold)
        grow(seeds, foreground, given.as_uint8(_BOUNDARY, is_boundary=True), settings.steps)
        own = seeds[slices_of(given.block, given.read)]
        grown = Fragments.of_names(own, given.block, self.plan.shape)
        grown.tables["seeds"] = grown.tables.pop("names")
        return grown

    def _merge_by_seed(self, fragments: FragmentTables) -> Objects:
        return fragments.objects((), self.settings.min_size, lambda _, tables, __: tables["seeds"])
